#pragma once

// The words of CUDA C++ that let a host compiler build a kernel's own source. Include it after all
// other headers, and just before the kernel's: from here on the code takes itself for device code.
#include <bit>
#include <cmath>
#include <cstring>

#include <lockstep/simulator/kernels/grid.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are CUDA's names
#undef __global__
#undef __device__
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(...)
// A block's threads are fibres of one host thread, and no two blocks run on it at once.
#define __shared__ thread_local

#define threadIdx (lockstep::simulator::position.thread)
#define blockIdx (lockstep::simulator::position.block)
#define blockDim (lockstep::simulator::position.block_size)
#define gridDim (lockstep::simulator::position.grid_size)

inline void __syncthreads() { lockstep::simulator::synchronize_block(); }
inline void __syncwarp(unsigned mask = ~0U) { lockstep::simulator::synchronize_warp(mask); }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

/// The value of the lane `source`, within this lane's group of `width`.
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const int lane = (lockstep::simulator::position.lane & -width) | (source & (width - 1));
  std::memcpy(&value, &lockstep::simulator::exchange_in_warp(mask, bits)[lane], sizeof value);
  return value;
}

// A lane whose source would lie outside its group keeps its own value.
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  const int own = lockstep::simulator::position.lane & (width - 1);
  return __shfl_sync(mask, value, own + delta < width ? own + delta : own, width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  const int own = lockstep::simulator::position.lane & (width - 1);
  return __shfl_sync(mask, value, own >= delta ? own - delta : own, width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return __shfl_sync(mask, value, lockstep::simulator::position.lane ^ flipped);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const auto& votes = lockstep::simulator::exchange_in_warp(mask, predicate != 0 ? 1 : 0);
  unsigned ballot = 0;
  for (size_t lane = 0; lane < votes.size(); ++lane) ballot |= (votes[lane] & 1) << lane;
  return ballot & mask;
}

// Fibres take turns only where they wait, so a plain addition is atomic.
template <class T>
T atomicAdd(T* target, T value) {
  const T before = *target;
  *target += value;
  return before;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
