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

// log(1 + s) is 2 atanh(s / (2 + s)), whose series is short for s up to 1, and needs no branch.
template <class Lanes>
LOCKSTEP_KERNEL WithSlope<Lanes> softplus(typename Lanes::V x) {
  const auto zero = Lanes::splat(0);
  const auto one = Lanes::splat(1);
  const auto small = Lanes::exp(Lanes::if_negative(x, x, zero - x));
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

#include <lockstep/models/kernels/conv.inl>
#include <lockstep/models/kernels/norm.inl>
#include <lockstep/models/kernels/pointwise.inl>
#include <lockstep/models/kernels/scan.inl>
