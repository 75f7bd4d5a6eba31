#pragma once

// All of a kernel's loads and stores go through these classes, where the simulator checks them.
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <lockstep/ops/kernels/gpu/lanes.cuh>

namespace lockstep::models::kernels {

/// The 16-bit types. They are converted in pairs, with the first value in the lower half of a word.
struct Bf16 {
  static LOCKSTEP_KERNEL float2 widen(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  static LOCKSTEP_KERNEL uint32_t narrow(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }

  uint16_t bits;
};

struct Fp16 {
  static LOCKSTEP_KERNEL float2 widen(uint32_t pair) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
  static LOCKSTEP_KERNEL uint32_t narrow(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }

  uint16_t bits;
};

/// Values as they lie in memory, which one instruction moves. A thread waits for a load at the
/// first use of its result, so a kernel issues all its loads before it widens any.
template <class T, int kSize>
struct Stored {
  static constexpr int kBytes = sizeof(T) * kSize;
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr bool kIsWide = std::is_same_v<T, float>;

  static LOCKSTEP_KERNEL Stored from(Pack<kSize> x) {
    Stored result;
    LOCKSTEP_EACH(i, kWords) {
      if constexpr (kIsWide) {
        result.words[i] = __float_as_uint(x.values[i]);
      } else {
        result.words[i] = T::narrow(x.values[2 * i], x.values[((2 * i) + 1) % kSize]);
      }
    }
    return result;
  }

  LOCKSTEP_KERNEL Pack<kSize> wide() const {
    Pack<kSize> result;
    LOCKSTEP_EACH(i, kSize) {
      if constexpr (kIsWide) {
        result.values[i] = __uint_as_float(words[i]);
      } else {
        result.values[i] = i % 2 == 0 ? T::widen(words[i / 2]).x : T::widen(words[i / 2]).y;
      }
    }
    return result;
  }

  uint32_t words[kWords];
};

/// An array of `T` in global memory, from its element `first` on, with a pack at every `stride`
/// elements. Each access can be turned off, which costs no branch, and such a load gives zeros.
template <class T, int kSize = kPack>
class Span {
 public:
  LOCKSTEP_KERNEL Span(const Array& array, int64_t first)
      : array_(array), first_(static_cast<T*>(array.data) + first), stride_bytes_(sizeof(T)) {}

  // If the assembler saw that two arrays have the same stride, it would share the product and then
  // need two additions for each address. So the size is taken from the array, and not from `T`.
  LOCKSTEP_KERNEL Span(const Array& array, int64_t first, int stride) : Span(array, first) {
    stride_bytes_ = stride * (array.type == Type::fp32 ? 4 : 2);
  }

  LOCKSTEP_KERNEL bool exists() const { return array_.data != nullptr; }

  LOCKSTEP_KERNEL Stored<T, kSize> load(int index, bool is_on = true) const {
    Stored<T, kSize> result{};
    load_global<kBytes>(address(index, is_on), result.words, is_on);
    return result;
  }

  LOCKSTEP_KERNEL void store(int index, Pack<kSize> x, bool is_on = true) const {
    store_global<kBytes>(address(index, is_on), Stored<T, kSize>::from(x).words, is_on);
  }

  LOCKSTEP_KERNEL void add(int index, Pack<kSize> x) const {
    add_atomically(static_cast<float*>(address(index, true)), x.values);
  }

 private:
  static constexpr int kBytes = Stored<T, kSize>::kBytes;

  LOCKSTEP_KERNEL void* address(int index, bool is_used) const {
    void* const place = address_of(first_, index, stride_bytes_);
    if (is_used) check_global_access(array_.data, array_.bytes, place, kBytes);
    return place;
  }

  const Array& array_;
  T* first_;
  int stride_bytes_;
};

/// Floats for a `__shared__` variable.
template <int kFloats>
class Shared : SharedMemoryCheck<kFloats> {
 public:
  template <int kSize>
  LOCKSTEP_KERNEL Pack<kSize> load(int at) {
    this->check_access(at, kSize, false);
    return reinterpret_cast<const Aligned<kSize>*>(values_ + at)->pack;
  }

  template <int kSize>
  LOCKSTEP_KERNEL void store(int at, Pack<kSize> x) {
    this->check_access(at, kSize, true);
    *reinterpret_cast<Aligned<kSize>*>(values_ + at) = {x};
  }

 private:
  template <int kSize>
  struct alignas(sizeof(float) * kSize) Aligned {
    Pack<kSize> pack;
  };

  alignas(16) float values_[kFloats];
};

}  // namespace lockstep::models::kernels
