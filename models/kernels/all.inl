// The kernels, for any `Lanes`. They have no include guards, because Highway compiles them once for
// each instruction set.
//
// A `Lanes` has kWidth channels in each value `V`. Its loads and stores take the `count` of
// channels that are left, and loads give zeros beyond that. Their template argument is the array's
// type, or void to have it looked up.

LOCKSTEP_KERNEL int64_t smaller(int64_t first, int64_t second) {
  return first < second ? first : second;
}

template <class Lanes>
struct WithSlope {
  typename Lanes::V value;
  typename Lanes::V slope;
};

template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> silu(typename Lanes::V x) {
  const auto one = Lanes::splat(1);
  const auto sigmoid = Lanes::divide(one, one + Lanes::exp(Lanes::splat(0) - x));
  const auto value = x * sigmoid;
  return {value, Lanes::fma(value, one - sigmoid, sigmoid)};
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> gelu(typename Lanes::V x) {
  const auto one = Lanes::splat(1);
  const auto size = Lanes::if_negative(x, Lanes::splat(0) - x, x);
  const auto t = Lanes::divide(one, Lanes::fma(size, Lanes::splat(0.231641888F), one));
  const auto bell = Lanes::exp(x * x * Lanes::splat(-0.5F));
  auto series = Lanes::fma(Lanes::splat(0.530702714F), t, Lanes::splat(-0.726576013F));
  series = Lanes::fma(series, t, Lanes::splat(0.710706870F));
  series = Lanes::fma(series, t, Lanes::splat(-0.142248368F));
  const auto tail = Lanes::fma(series, t, Lanes::splat(0.127414796F)) * (t * bell);
  const auto below = Lanes::if_negative(x, tail, one - tail);
  return {x * below, Lanes::fma(x * bell, Lanes::splat(0.398942280F), below)};
}

// `small` is exp(-|x|). log(1 + s) is 2 atanh(s / (2 + s)), whose series is short for s up to 1,
// and needs no branch.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> softplus(typename Lanes::V x, typename Lanes::V small) {
  const auto zero = Lanes::splat(0);
  const auto one = Lanes::splat(1);
  const auto z = Lanes::divide(small, Lanes::splat(2) + small);
  const auto square = z * z;
  auto series = Lanes::splat(2.0F / 13);
  LOCKSTEP_UNROLL
  for (int odd = 11; odd > 0; odd -= 2)
    series = Lanes::fma(series, square, Lanes::splat(2.0F / odd));
  return {Lanes::fma(series, z, Lanes::if_negative(x, zero, x)),
          Lanes::divide(Lanes::if_negative(x, small, one), one + small)};
}

// Adds to a sum that one task has to itself, or `starts` it.
template <class Lanes>
LOCKSTEP_KERNEL void accumulate(const Array& sums, int64_t at, int count, typename Lanes::V value,
                                bool starts) {
  Lanes::template store<float>(
      sums, at, count, starts ? value : value + Lanes::template load<float>(sums, at, count));
}

LOCKSTEP_KERNEL float* floats(const Array& array) { return static_cast<float*>(array.data); }

// The rows and the channels of one task.
struct Tile {
  LOCKSTEP_KERNEL Tile(const TileProblem& p, int64_t task) {
    const int runs = (p.channels + p.channels_per_task - 1) / p.channels_per_task;
    run_of_rows = task / runs;
    begin = run_of_rows * p.rows_per_task;
    end = smaller(begin + p.rows_per_task, p.rows);
    first_channel = static_cast<int>(task % runs) * p.channels_per_task;
    last_channel = static_cast<int>(smaller(first_channel + p.channels_per_task, p.channels));
  }

  int64_t run_of_rows, begin, end;
  int first_channel, last_channel;
};

#include <lockstep/models/kernels/conv.inl>
#include <lockstep/models/kernels/norm.inl>
#include <lockstep/models/kernels/pointwise.inl>
#include <lockstep/models/kernels/scan.inl>
