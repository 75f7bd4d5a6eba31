// A few rows at a time, which a CPU can still read as streams.
template <class Lanes, bool kIsBackward>
LOCKSTEP_KERNEL void walk_gelu(const BiasGelu& p, int64_t task) {
  using V = typename Lanes::V;
  constexpr int kRows = 4;
  const auto& a = p.arrays;
  const Rows rows(p, task);
  for (int64_t row = rows.begin; row < rows.end; row += kRows) {
    for (int c = 0; c < p.channels; c += Lanes::kWidth) {
      const int left = p.channels - c;
      const auto count = [&](int r) { return row + r < rows.end ? left : 0; };
      const auto at = [&](int r) { return ((row + r) * p.channels) + c; };
      const V bias = Lanes::template load<float>(a.bias, c, left);
      V x[kRows], d_y[kRows];
      for (int r = 0; r < kRows; ++r) {
        Lanes::prefetch(a.x, at(r + kRows));
        Lanes::prefetch(a.y, at(r + kRows));
        if (kIsBackward) Lanes::prefetch(a.d_y, at(r + kRows));
        x[r] = Lanes::load(a.x, at(r), count(r));
        d_y[r] = kIsBackward ? Lanes::load(a.d_y, at(r), count(r)) : Lanes::splat(0);
      }
      V sum = Lanes::splat(0);
      for (int r = 0; r < kRows; ++r) {
        const WithSlope<Lanes> y = gelu<Lanes>(x[r] + bias);
        x[r] = kIsBackward ? d_y[r] * y.slope : y.value;
        sum = sum + x[r];
      }
      for (int r = 0; r < kRows; ++r) Lanes::store(a.y, at(r), count(r), x[r]);
      if (kIsBackward)
        accumulate<Lanes>(a.d_bias, (task * p.channels) + c, left, sum, row == rows.begin);
    }
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const BiasGelu& p, int64_t task) {
  p.arrays.d_y.data != nullptr ? walk_gelu<Lanes, true>(p, task) : walk_gelu<Lanes, false>(p, task);
}

// Its rows are single elements.
template <class Lanes>
LOCKSTEP_KERNEL void run_task(const Swiglu& p, int64_t task) {
  const auto& a = p.arrays;
  const Rows rows(p, task);
  for (int64_t at = rows.begin; at < rows.end; at += Lanes::kWidth) {
    const auto left = static_cast<int>(rows.end - at);
    const Gated<Lanes> gated(Lanes::load(a.gate, at, left), Lanes::load(a.up, at, left));
    if (a.d_y.data == nullptr) {
      Lanes::store(a.y, at, left, gated.y());
      continue;
    }
    const auto d_y = Lanes::load(a.d_y, at, left);
    Lanes::store(a.d_gate, at, left, gated.d_gate(d_y));
    Lanes::store(a.d_up, at, left, gated.d_up(d_y));
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const Rope& p, int64_t task) {
  const auto& a = p.arrays;
  const int half = p.channels / 2;
  const Rows rows(p, task);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t at = row * p.channels;
    const int64_t angles = row / p.heads % p.positions * half;
    for (int c = 0, left = half; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
      const auto cos = Lanes::load(a.cos, angles + c, left);
      const auto sin = Lanes::load(a.sin, angles + c, left) * Lanes::splat(p.direction);
      auto first = Lanes::load(a.x, at + c, left);
      auto second = Lanes::load(a.x, at + half + c, left);
      rotate<Lanes>(first, second, cos, sin);
      Lanes::store(a.y, at + c, left, first);
      Lanes::store(a.y, at + half + c, left, second);
    }
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const ShiftedExp& p, int64_t task) {
  // One running sum over a whole vocabulary would lose the unlikely tokens.
  constexpr int kRun = 256;
  const auto& a = p.arrays;
  const Rows rows(p, task);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto shift = Lanes::splat(floats(a.shift)[row]);
    const auto scale = Lanes::splat(a.scale.data != nullptr ? floats(a.scale)[row] : 1);
    double total = 0;
    for (int first = 0; first < p.channels; first += kRun) {
      auto sum = Lanes::splat(0);
      for (int c = first; c < smaller(first + kRun, p.channels); c += Lanes::kWidth) {
        const int64_t at = (row * p.channels) + c;
        const int left = p.channels - c;
        const auto value = Lanes::exp(Lanes::template load<float>(a.logits, at, left) - shift);
        sum = sum + Lanes::first(left, value);
        Lanes::store(a.values, at, left, value * scale);
      }
      total += Lanes::sum(sum);
    }
    floats(a.sums)[row] = static_cast<float>(total);
  }
}

// The compiler vectorises the loop that fills `factors`.
template <class Lanes>
LOCKSTEP_KERNEL void run_task(const Dropout& p, int64_t task) {
  constexpr int kRun = 256;
  const auto& a = p.arrays;
  const Rows rows(p, task);
  float factors[kRun];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const RowMask mask(p, static_cast<const uint64_t*>(a.seeds.data)[row]);
    for (int64_t first = 0; first < p.channels; first += kRun) {
      const auto count = static_cast<int>(smaller<int64_t>(kRun, p.channels - first));
      for (int c = 0; c < count; ++c) factors[c] = mask(static_cast<uint32_t>(first) + c);
      for (int c = 0; c < count; c += Lanes::kWidth) {
        const int64_t at = (row * p.channels) + first + c;
        const auto x = a.x.data != nullptr ? Lanes::load(a.x, at, count - c) : Lanes::splat(1);
        Lanes::store(a.y, at, count - c, x * Lanes::template load<float>({factors}, c, count - c));
      }
    }
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const ColumnSums& p, int64_t task) {
  const int64_t first = task * ColumnSums::kColumns;
  const auto columns = static_cast<int>(smaller<int64_t>(ColumnSums::kColumns, p.columns - first));
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int c = 0; c < columns; c += Lanes::kWidth) {
      const auto part =
          Lanes::template load<float>(p.arrays.parts, (row * p.columns) + first + c, columns - c);
      accumulate<Lanes>(p.arrays.sums, first + c, columns - c, part, /*starts=*/row == 0);
    }
  }
}
