#pragma once

// What one thread of a GPU computes with. nvcc compiles these headers for real GPUs, and the
// simulator compiles them for the host.
#include <lockstep/ops/kernels/problems.h>

// NOLINTBEGIN(bugprone-macro-parentheses): the first argument is a name
#define LOCKSTEP_EACH(i, count) LOCKSTEP_UNROLL for (int i = 0; i < (count); ++i)
#define LOCKSTEP_EACH_BACK(i, count) LOCKSTEP_UNROLL for (int i = (count) - 1; i >= 0; --i)
// NOLINTEND(bugprone-macro-parentheses)

namespace lockstep::models::kernels {

#include <lockstep/ops/kernels/formulas.inl>

/// Neighbouring values in a thread's registers.
template <int kSize>
struct Pack {
  float values[kSize];
};

template <int kSize>
LOCKSTEP_KERNEL Pack<kSize> operator+(Pack<kSize> x, Pack<kSize> y) {
  LOCKSTEP_EACH(i, kSize) x.values[i] += y.values[i];
  return x;
}

template <int kSize>
LOCKSTEP_KERNEL Pack<kSize> operator-(Pack<kSize> x, Pack<kSize> y) {
  LOCKSTEP_EACH(i, kSize) x.values[i] -= y.values[i];
  return x;
}

template <int kSize>
LOCKSTEP_KERNEL Pack<kSize> operator*(Pack<kSize> x, Pack<kSize> y) {
  LOCKSTEP_EACH(i, kSize) x.values[i] *= y.values[i];
  return x;
}

template <int kSize>
struct ThreadLanes {
  using V = Pack<kSize>;

  static LOCKSTEP_KERNEL V splat(float value) {
    V result;
    LOCKSTEP_EACH(i, kSize) result.values[i] = value;
    return result;
  }
  static LOCKSTEP_KERNEL V fma(V x, V y, V z) {
    LOCKSTEP_EACH(i, kSize) x.values[i] = (x.values[i] * y.values[i]) + z.values[i];
    return x;
  }
  static LOCKSTEP_KERNEL V divide(V x, V y) {
    LOCKSTEP_EACH(i, kSize) x.values[i] *= fast_reciprocal(y.values[i]);
    return x;
  }
  static LOCKSTEP_KERNEL V abs(V x) {
    LOCKSTEP_EACH(i, kSize) x.values[i] = fabsf(x.values[i]);
    return x;
  }
  static LOCKSTEP_KERNEL V max(V x, V y) {
    LOCKSTEP_EACH(i, kSize) x.values[i] = fmaxf(x.values[i], y.values[i]);
    return x;
  }
  static LOCKSTEP_KERNEL V if_negative(V x, V then, V otherwise) {
    LOCKSTEP_EACH(i, kSize) x.values[i] = x.values[i] < 0 ? then.values[i] : otherwise.values[i];
    return x;
  }

  /// The change of base goes with `x`, so that several `y` share it.
  static LOCKSTEP_KERNEL V exp_of_product(V x, V y) {
    LOCKSTEP_EACH(i, kSize) x.values[i] = fast_exp2(x.values[i] * 1.44269504F * y.values[i]);
    return x;
  }
  static LOCKSTEP_KERNEL V exp(V x) { return exp_of_product(x, splat(1)); }

  /// Over this thread's channels.
  static LOCKSTEP_KERNEL float sum(V x) {
    LOCKSTEP_EACH(i, kSize - 1) x.values[0] += x.values[i + 1];
    return x.values[0];
  }
};

/// The lanes whose numbers differ only in kSize / 2 · kDistance, …, 2 · kDistance and kDistance add
/// up their packs, and the i-th of them gets the sum of value i. In each round a lane hands half of
/// its values to a partner, so this takes kSize - 1 shuffles in all.
template <int kDistance, int kSize>
LOCKSTEP_KERNEL float transposed_sum(Pack<kSize> x) {
  if constexpr (kSize == 1) {
    return x.values[0];
  } else {
    constexpr int kHalf = kSize / 2;
    const bool is_upper = (threadIdx.x & (kHalf * kDistance)) != 0;
    Pack<kHalf> sums;
    LOCKSTEP_EACH(i, kHalf) {
      const float lower = x.values[i];
      const float upper = x.values[i + kHalf];
      sums.values[i] = (is_upper ? upper : lower) +
                       __shfl_xor_sync(~0U, is_upper ? lower : upper, kHalf * kDistance);
    }
    return transposed_sum<kDistance>(sums);
  }
}

}  // namespace lockstep::models::kernels
