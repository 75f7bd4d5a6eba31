#pragma once

#include <cmath>
#include <type_traits>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/models/kernels/problems.h>

namespace lockstep::models::kernels {

/// Neighbouring values, which one instruction loads.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  T values[kSize];
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a statement
#define LOCKSTEP_EACH_VALUE(statement) LOCKSTEP_UNROLL for (int i = 0; i < kSize; ++i) statement
// NOLINTEND(bugprone-macro-parentheses)

template <int kSize>
LOCKSTEP_KERNEL Pack<float, kSize> operator+(Pack<float, kSize> x, Pack<float, kSize> y) {
  LOCKSTEP_EACH_VALUE(x.values[i] += y.values[i]);
  return x;
}

template <int kSize>
LOCKSTEP_KERNEL Pack<float, kSize> operator-(Pack<float, kSize> x, Pack<float, kSize> y) {
  LOCKSTEP_EACH_VALUE(x.values[i] -= y.values[i]);
  return x;
}

template <int kSize>
LOCKSTEP_KERNEL Pack<float, kSize> operator*(Pack<float, kSize> x, Pack<float, kSize> y) {
  LOCKSTEP_EACH_VALUE(x.values[i] *= y.values[i]);
  return x;
}

/// Lanes that are a `Group` of threads, each with `kSize` channels. Counts of channels are
/// multiples of that. The group has kThreads, this thread's `index()`, and `exchange(value,
/// distance)`.
template <class Group, int kSize>
struct ThreadLanes {
  using V = Pack<float, kSize>;
  static constexpr int kWidth = Group::kThreads * kSize;
  /// Whether a scan's task has no more channels than that.
  static constexpr bool kSpansATask = kWidth == kGpuChannels;

  static LOCKSTEP_KERNEL int own() { return Group::index() * kSize; }
  static LOCKSTEP_KERNEL bool leads() { return Group::index() == 0; }

  /// A GPU hides its waits behind other warps.
  static LOCKSTEP_KERNEL void prefetch(const Array& /*array*/, int64_t /*at*/) {}

  /// Keeps the compiler from moving the loads before it down to their uses, to save registers.
  static LOCKSTEP_KERNEL void start_loads() {
#ifdef __CUDACC__
    __syncwarp(__activemask());
#endif
  }

  static LOCKSTEP_KERNEL V splat(float value) {
    V result;
    LOCKSTEP_EACH_VALUE(result.values[i] = value);
    return result;
  }
  static LOCKSTEP_KERNEL V fma(V x, V y, V z) { return (x * y) + z; }
  static LOCKSTEP_KERNEL V first(int count, V x) { return own() < count ? x : splat(0); }
  static LOCKSTEP_KERNEL V if_negative(V x, V then, V otherwise) {
    LOCKSTEP_EACH_VALUE(x.values[i] = x.values[i] < 0 ? then.values[i] : otherwise.values[i]);
    return x;
  }

  // CUDA's exact versions have branches.
  static LOCKSTEP_KERNEL V exp(V x) {
#ifdef __CUDACC__
    LOCKSTEP_EACH_VALUE(x.values[i] = __expf(x.values[i]));
#else
    LOCKSTEP_EACH_VALUE(x.values[i] = expf(x.values[i]));
#endif
    return x;
  }
  static LOCKSTEP_KERNEL V divide(V x, V y) {
#ifdef __CUDACC__
    LOCKSTEP_EACH_VALUE(x.values[i] = __fdividef(x.values[i], y.values[i]));
#else
    LOCKSTEP_EACH_VALUE(x.values[i] /= y.values[i]);
#endif
    return x;
  }

  template <class T = void>
  static LOCKSTEP_KERNEL V load(const Array& array, int64_t at, int count) {
    if constexpr (std::is_void_v<T>) {
      if (array.type == Type::fp32) return load<float>(array, at, count);
      return array.type == Type::bf16 ? load<c10::BFloat16>(array, at, count)
                                      : load<c10::Half>(array, at, count);
    } else {
      Pack<T, kSize> stored{};
      if (own() < count)
        stored = *reinterpret_cast<const Pack<T, kSize>*>(static_cast<const T*>(array.data) + at +
                                                          own());
      V result;
      LOCKSTEP_EACH_VALUE(result.values[i] = static_cast<float>(stored.values[i]));
      return result;
    }
  }

  template <class T = void>
  static LOCKSTEP_KERNEL void store(const Array& array, int64_t at, int count, V x) {
    if constexpr (std::is_void_v<T>) {
      if (array.type == Type::fp32) return store<float>(array, at, count, x);
      return array.type == Type::bf16 ? store<c10::BFloat16>(array, at, count, x)
                                      : store<c10::Half>(array, at, count, x);
    } else {
      Pack<T, kSize> stored;
      LOCKSTEP_EACH_VALUE(stored.values[i] = static_cast<T>(x.values[i]));
      if (own() < count)
        *reinterpret_cast<Pack<T, kSize>*>(static_cast<T*>(array.data) + at + own()) = stored;
    }
  }

  static LOCKSTEP_KERNEL V gather(const float* source, int stride, int count) {
    V result;
    LOCKSTEP_EACH_VALUE(result.values[i] = own() < count ? source[(own() + i) * stride] : 0);
    return result;
  }
  static LOCKSTEP_KERNEL void scatter(float* target, int stride, int count, V x) {
    if (own() >= count) return;
    LOCKSTEP_EACH_VALUE(target[(own() + i) * stride] = x.values[i]);
  }
  static LOCKSTEP_KERNEL void add_atomically(float* target, int count, bool counts, V x) {
    if (own() >= count) return;
    LOCKSTEP_EACH_VALUE(Group::add_atomically(target + own() + i, counts ? x.values[i] : 0));
  }

  /// Over all channels.
  static LOCKSTEP_KERNEL float sum(V x) {
    float total = 0;
    LOCKSTEP_EACH_VALUE(total += x.values[i]);
    LOCKSTEP_UNROLL
    for (int distance = Group::kThreads / 2; distance > 0; distance /= 2)
      total += Group::exchange(total, distance);
    return total;
  }

  /// Adds the sum of each of the first `length` terms to target[places[s] · stride], or `starts`
  /// that.
  static LOCKSTEP_KERNEL void add_sums(V (&terms)[kSegment], float* target,
                                       const int (&places)[kSegment], int stride, int length,
                                       bool starts) {
    if constexpr (Group::kThreads < kSegment) {
      for (int s = 0; s < length; ++s) {
        const float total = sum(terms[s]);
        if (leads()) target[places[s] * stride] = total + (starts ? 0 : target[places[s] * stride]);
      }
    } else {
      const float total = transposed_sum(terms);
      int place = 0;
      LOCKSTEP_UNROLL
      for (int s = 0; s < kSegment; ++s) place = s == Group::index() ? places[s] * stride : place;
      if (Group::index() < length) target[place] = total + (starts ? 0 : target[place]);
    }
  }

 private:
  // Thread s gets the sum of term s. In each round a thread hands half of its terms to a partner,
  // so this takes 16 exchanges where a sum for each term would take 80.
  static LOCKSTEP_KERNEL float transposed_sum(const V (&terms)[kSegment]) {
    float sums[kSegment];
    LOCKSTEP_UNROLL
    for (int s = 0; s < kSegment; ++s) {
      sums[s] = 0;
      LOCKSTEP_EACH_VALUE(sums[s] += terms[s].values[i]);
    }
    fold<kSegment / 2>(sums);
    LOCKSTEP_UNROLL
    for (int distance = kSegment; distance < Group::kThreads; distance *= 2)
      sums[0] += Group::exchange(sums[0], distance);
    return sums[0];
  }

  template <int kHalf>
  static LOCKSTEP_KERNEL void fold(float (&sums)[kSegment]) {
    const bool upper = (Group::index() & kHalf) != 0;
    LOCKSTEP_UNROLL
    for (int s = 0; s < kHalf; ++s)
      sums[s] = (upper ? sums[s + kHalf] : sums[s]) +
                Group::exchange(upper ? sums[s] : sums[s + kHalf], kHalf);
    if constexpr (kHalf > 1) fold<kHalf / 2>(sums);
  }
};

#undef LOCKSTEP_EACH_VALUE

}  // namespace lockstep::models::kernels
