#pragma once

// What one GPU thread does. All but the atomic additions and the sum over a warp also compile for
// the host, where the tests run every thread of a grid in turn.
#include <cmath>

#include <lockstep/models/scan/problem.h>

namespace lockstep::models::scan {

#include <lockstep/models/scan/steps.inl>

inline constexpr int kWarp = 32;
inline constexpr int kThreadsPerBlock = 64;

/// One channel. A thread past the last channel computes zeros, since its warp needs it for sums.
struct OneLane {
  using V = float;
  struct Softplus {
    V value;
    V slope;
  };

  bool active;

  static LOCKSTEP_KERNEL V splat(float value) { return value; }
  static LOCKSTEP_KERNEL V exp(V x) { return expf(x); }
  static LOCKSTEP_KERNEL Softplus softplus(V x) {
    const V small = expf(-fabsf(x));
    return {fmaxf(x, 0) + log1pf(small), (x < 0 ? small : 1) / (1 + small)};
  }

  template <class T>
  LOCKSTEP_KERNEL V load(const T* source) const {
    return active ? static_cast<float>(*source) : 0;
  }
  template <class T>
  LOCKSTEP_KERNEL void store(T* target, V value) const {
    if (active) *target = static_cast<T>(value);
  }

#ifdef __CUDA_ARCH__
  __device__ void add_to(float* target, V value) const {
    if (active) atomicAdd(target, value);
  }
  static __device__ void add_sum_to(float* target, V value) {
    LOCKSTEP_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value += __shfl_down_sync(0xffffffff, value, distance);
    }
    if (threadIdx.x % kWarp == 0) atomicAdd(target, value);
  }
#else
  void add_to(float* target, V value) const {
    if (active) *target += value;
  }
  static void add_sum_to(float* target, V value) { *target += value; }
#endif
};

/// A warp takes 32 neighbouring channels of one route of one sample, so its loads are one run.
template <class T>
LOCKSTEP_KERNEL int warps_per_route(const Problem<T>& problem) {
  return (problem.channels + kWarp - 1) / kWarp;
}

template <class T>
int64_t blocks_for(const Problem<T>& problem) {
  const int64_t threads = int64_t{problem.batch} * kRoutes * warps_per_route(problem) * kWarp;
  return (threads + kThreadsPerBlock - 1) / kThreadsPerBlock;
}

template <Pass kPass, class T>
LOCKSTEP_KERNEL void run_thread(const Problem<T>& problem, int64_t block, int thread) {
  const int64_t warp = ((block * kThreadsPerBlock) + thread) / kWarp;
  const int warps = warps_per_route(problem);
  const auto row = static_cast<int>(warp / warps);
  const int channel = (static_cast<int>(warp % warps) * kWarp) + (thread % kWarp);
  // A sample's four routes run side by side, which lets them share `u` and `y` in the cache.
  const int sample = row / kRoutes;
  if (sample >= problem.batch) return;
  const bool active = channel < problem.channels;
  scan_route<kPass>(OneLane{active}, problem, row % kRoutes, sample, active ? channel : 0);
}

}  // namespace lockstep::models::scan
