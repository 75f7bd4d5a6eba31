// A row is read up to three times, but only the first comes from memory.

LOCKSTEP_KERNEL float keep_factor(const NormProblem& p, const Array& keep, int64_t row) {
  return keep.data != nullptr ? floats(keep)[row / p.rows_per_sample] * p.keep_scale : 1;
}

template <class Lanes>
LOCKSTEP_KERNEL void normalize_row(const NormForward& p, int64_t row) {
  using V = typename Lanes::V;
  const auto& a = p.arrays;
  const int64_t at = row * p.channels;
  const bool adds = a.branch.data != nullptr;
  const Array& input = adds ? a.sum : a.x;
  const V keep = Lanes::splat(keep_factor(p, a.keep, row));
  V total = Lanes::splat(0);
  for (int c = 0, left = p.channels; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
    V x = Lanes::load(a.x, at + c, left);
    if (adds) {
      x = Lanes::fma(keep, Lanes::load(a.branch, at + c, left), x);
      Lanes::store(a.sum, at + c, left, x);
      // Backward will see the sum as it was rounded.
      if (a.sum.type != Type::fp32) x = Lanes::load(a.sum, at + c, left);
    }
    total = total + x;
  }
  if (a.weight.data == nullptr) return;

  const float mean = p.centres ? Lanes::sum(total) / p.channels : 0;
  V squares = Lanes::splat(0);
  for (int c = 0, left = p.channels; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
    const V centred = Lanes::first(left, Lanes::load(input, at + c, left) - Lanes::splat(mean));
    squares = Lanes::fma(centred, centred, squares);
  }
  const float inverse = inverse_deviation(p, Lanes::sum(squares));
  floats(a.statistics)[2 * row] = mean;
  floats(a.statistics)[(2 * row) + 1] = inverse;
  for (int c = 0, left = p.channels; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
    V y = normalize<Lanes>(Lanes::load(input, at + c, left), mean, inverse) *
          Lanes::load(a.weight, c, left);
    if (a.bias.data != nullptr) y = y + Lanes::load(a.bias, c, left);
    if (a.gate.data != nullptr)
      y = Gated<Lanes>(Lanes::load(a.gate, (row * p.gate_stride) + c, left), y).y();
    Lanes::store(a.normed, at + c, left, y);
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const NormForward& p, int64_t task) {
  const Rows rows(p, task);
  for (int64_t row = rows.begin; row < rows.end; ++row) normalize_row<Lanes>(p, row);
}

// Some channels of a row: their normalised values, and the gradient before the gate.
template <class Lanes>
struct NormTerms {
  LOCKSTEP_KERNEL NormTerms(const NormBackward& p, int64_t row, int c, int left, float mean,
                            float inverse) {
    const auto& a = p.arrays;
    const int64_t at = (row * p.channels) + c;
    normalized = normalize<Lanes>(Lanes::load(a.sum, at, left), mean, inverse);
    weight = Lanes::load(a.weight, c, left);
    of_affine = of_gate = Lanes::load(a.d_normed, at, left);
    if (a.gate.data == nullptr) return;
    const auto bias = a.bias.data != nullptr ? Lanes::load(a.bias, c, left) : Lanes::splat(0);
    const Gated<Lanes> gated(Lanes::load(a.gate, (row * p.gate_stride) + c, left),
                             Lanes::fma(normalized, weight, bias));
    of_gate = gated.d_gate(of_gate);
    of_affine = gated.d_up(of_affine);
  }

  typename Lanes::V normalized, weight, of_affine, of_gate;
};

template <class Lanes, bool kTrains>
LOCKSTEP_KERNEL void differentiate_row(const NormBackward& p, int64_t task, int64_t row) {
  using V = typename Lanes::V;
  const auto& a = p.arrays;
  const int64_t at = row * p.channels;
  const bool normalizes = a.d_normed.data != nullptr;
  const float mean = normalizes ? floats(a.statistics)[2 * row] : 0;
  const float inverse = normalizes ? floats(a.statistics)[(2 * row) + 1] : 0;
  V sum = Lanes::splat(0);
  V sum_of_products = Lanes::splat(0);
  if (normalizes) {
    const bool starts = row == task * p.rows_per_task;
    for (int c = 0, left = p.channels; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
      const NormTerms<Lanes> t(p, row, c, left, mean, inverse);
      const V of_weight = t.of_affine * t.normalized;
      sum = Lanes::fma(t.of_affine, t.weight, sum);
      sum_of_products = Lanes::fma(of_weight, t.weight, sum_of_products);
      if (a.d_gate.data != nullptr) Lanes::store(a.d_gate, at + c, left, t.of_gate);
      if (!kTrains) continue;
      accumulate<Lanes>(a.d_parameters, (2 * task * p.channels) + c, left, of_weight, starts);
      accumulate<Lanes>(a.d_parameters, (((2 * task) + 1) * p.channels) + c, left, t.of_affine,
                        starts);
    }
  }

  const NormGradient<Lanes> gradient(p, Lanes::sum(sum), Lanes::sum(sum_of_products), inverse);
  const V keep = Lanes::splat(keep_factor(p, a.keep, row));
  for (int c = 0, left = p.channels; left > 0; c += Lanes::kWidth, left -= Lanes::kWidth) {
    V d_x = a.d_sum.data != nullptr ? Lanes::load(a.d_sum, at + c, left) : Lanes::splat(0);
    if (normalizes) {
      const NormTerms<Lanes> t(p, row, c, left, mean, inverse);
      d_x = gradient.added_to(d_x, t.normalized, t.of_affine * t.weight);
    }
    if (a.d_x.data != nullptr) Lanes::store(a.d_x, at + c, left, d_x);
    if (a.d_branch.data != nullptr) Lanes::store(a.d_branch, at + c, left, d_x * keep);
  }
}

template <class Lanes>
LOCKSTEP_KERNEL void run_task(const NormBackward& p, int64_t task) {
  const Rows rows(p, task);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    p.arrays.d_parameters.data != nullptr ? differentiate_row<Lanes, true>(p, task, row)
                                          : differentiate_row<Lanes, false>(p, task, row);
  }
}
