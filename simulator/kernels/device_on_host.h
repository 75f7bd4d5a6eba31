#pragma once

// The simulator's version of ops/kernels/gpu/device.cuh.
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <stdexcept>

#include <lockstep/simulator/kernels/shared_memory.h>

namespace lockstep::simulator {

/// An approximate instruction's result: up to `ulps` away from the exact one, in a direction that
/// follows from the argument, and zero in place of a subnormal number. Powers of two stay exact.
inline float approximately(float exact, float argument, int ulps) {
  if (!std::isnormal(exact)) return std::isfinite(exact) ? 0 * exact : exact;
  const auto bits = std::bit_cast<uint32_t>(exact);
  if (bits << 9 == 0) return exact;
  const uint32_t draw = (std::bit_cast<uint32_t>(argument) * 0x9e3779b1U) >> 16;
  return std::bit_cast<float>(bits + ((draw * ((2 * ulps) + 1)) >> 16) - ulps);
}

}  // namespace lockstep::simulator

namespace lockstep::models::kernels {

// The errors are the largest that the PTX manual allows.
inline float fast_exp2(float x) { return simulator::approximately(std::exp2(x), x, 2); }
inline float fast_reciprocal(float x) { return simulator::approximately(1 / x, x, 1); }

inline void* address_of(void* base, int index, int bytes) {
  // The array may be absent, and the index out of range, for an access that is turned off.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<intptr_t>(base) + (int64_t{index} * bytes));
}

inline int forget(int x) { return x; }
inline void start_loads() {}

template <int kBytes, int kWords>
void load_global(const void* at, uint32_t (&x)[kWords], bool is_on) {
  if (is_on) std::memcpy(x, at, kBytes);
}

template <int kBytes, int kWords>
void store_global(void* at, const uint32_t (&x)[kWords], bool is_on) {
  if (is_on) std::memcpy(at, x, kBytes);
}

// Fibres take turns only where they wait, so a plain addition is atomic.
template <int kSize>
void add_atomically(float* at, const float (&x)[kSize]) {
  for (int i = 0; i < kSize; ++i) at[i] += x[i];
}

inline void check_global_access(const void* array, size_t array_bytes, const void* address,
                                size_t bytes) {
  const auto place = reinterpret_cast<uintptr_t>(address);
  const uintptr_t offset = place - reinterpret_cast<uintptr_t>(array);
  if (offset >= array_bytes || offset + bytes > array_bytes)
    throw std::runtime_error("a thread reaches outside one of its arrays.");
  if (place % bytes != 0) throw std::runtime_error("a thread uses a misaligned address.");
}

template <int kWords>
class SharedMemoryCheck {
 public:
  void check_access(int first, int words, bool writes) {
    if (first < 0 || first + words > kWords || first % words != 0)
      throw std::runtime_error("a thread uses shared memory out of range, or misaligned.");
    for (simulator::SharedWord& word : std::span(words_ + first, words))
      writes ? word.write() : word.read();
  }

 private:
  simulator::SharedWord words_[kWords];
};

}  // namespace lockstep::models::kernels
