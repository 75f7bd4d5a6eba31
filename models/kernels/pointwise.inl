// A few rows at a time, which a CPU can still read as streams, and a GPU can load together.
template <class Lanes, class T>
LOCKSTEP_KERNEL void run_task(const BiasGelu& p, int64_t task) {
  using V = typename Lanes::V;
  constexpr int kRows = 4;
  const auto& a = p.arrays;
  const bool is_backward = a.d_y.data != nullptr;
  const Tile tile(p, task);
  for (int64_t row = tile.begin; row < tile.end; row += kRows) {
    for (int c = tile.first_channel; c < tile.last_channel; c += Lanes::kWidth) {
      const int left = tile.last_channel - c;
      const auto count = [&](int r) { return row + r < tile.end ? left : 0; };
      const auto at = [&](int r) { return ((row + r) * p.channels) + c; };
      const V bias = Lanes::load(a.bias, c, left);
      V x[kRows], d_y[kRows];
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Lanes::prefetch(a.x, at(r + kRows));
        Lanes::prefetch(a.y, at(r + kRows));
        if (is_backward) Lanes::prefetch(a.d_y, at(r + kRows));
        x[r] = Lanes::load(a.x, at(r), count(r));
        d_y[r] = is_backward ? Lanes::load(a.d_y, at(r), count(r)) : Lanes::splat(0);
      }
      V sum = Lanes::splat(0);
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const WithSlope<Lanes> y = gelu<Lanes>(x[r] + bias);
        x[r] = is_backward ? d_y[r] * y.slope : y.value;
        sum = sum + x[r];
      }
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) Lanes::store(a.y, at(r), count(r), x[r]);
      if (is_backward)
        accumulate<Lanes>(a.d_bias, (tile.run_of_rows * p.channels) + c, left, sum,
                          row == tile.begin);
    }
  }
}

// Its rows are single elements.
template <class Lanes, class T>
LOCKSTEP_KERNEL void run_task(const Swiglu& p, int64_t task) {
  const auto& a = p.arrays;
  const int64_t end = smaller((task + 1) * p.rows_per_task, p.rows);
  for (int64_t at = task * p.rows_per_task; at < end; at += Lanes::kWidth) {
    const auto left = static_cast<int>(end - at);
    const auto gate = silu<Lanes>(Lanes::load(a.gate, at, left));
    const auto up = Lanes::load(a.up, at, left);
    if (a.d_y.data == nullptr) {
      Lanes::store(a.y, at, left, gate.value * up);
      continue;
    }
    const auto d_y = Lanes::load(a.d_y, at, left);
    Lanes::store(a.d_gate, at, left, d_y * up * gate.slope);
    Lanes::store(a.d_up, at, left, d_y * gate.value);
  }
}

template <class Lanes, class T>
LOCKSTEP_KERNEL void run_task(const Rope& p, int64_t task) {
  const auto& a = p.arrays;
  const int half = p.channels / 2;
  const int64_t end = smaller((task + 1) * p.rows_per_task, p.rows);
  for (int64_t row = task * p.rows_per_task; row < end; ++row) {
    const int64_t at = row * p.channels;
    const int64_t angles = row / p.heads % p.positions * half;
    for (int c = 0, left = half; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
      const auto cos = Lanes::load(a.cos, angles + c, left);
      const auto sin = Lanes::load(a.sin, angles + c, left) * Lanes::splat(p.direction);
      const auto first = Lanes::load(a.x, at + c, left);
      const auto second = Lanes::load(a.x, at + half + c, left);
      Lanes::store(a.y, at + c, left, (first * cos) - (second * sin));
      Lanes::store(a.y, at + half + c, left, Lanes::fma(second, cos, first * sin));
    }
  }
}
