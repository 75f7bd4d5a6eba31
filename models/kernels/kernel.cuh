#pragma once

// The kernels on a GPU. nvcc compiles this for real ones, and the simulator for the host.
#include <lockstep/models/kernels/thread_lanes.h>

namespace lockstep::models::kernels {

#include <lockstep/models/kernels/all.inl>

inline constexpr int kWarp = 32;
inline constexpr int kThreadsPerBlock = 64;

/// The threads of a warp that share a task. Other tasks in the warp may take other branches.
template <int kGroupThreads>
struct WarpGroup {
  static constexpr int kThreads = kGroupThreads;

  static LOCKSTEP_KERNEL int index() { return static_cast<int>(threadIdx.x % kThreads); }
  static LOCKSTEP_KERNEL float exchange(float value, int distance) {
    const unsigned mask = (~0U >> (kWarp - kThreads))
                          << (threadIdx.x % kWarp / kThreads * kThreads);
    return __shfl_xor_sync(mask, value, distance);
  }
  static LOCKSTEP_KERNEL void add_atomically(float* target, float value) {
    atomicAdd(target, value);
  }
};

template <class P>
inline constexpr int kThreadsPerTask = kGpuChannels / P::kPerThread;

template <class P, class T>
__global__ void __launch_bounds__(kThreadsPerBlock) kernel(const __grid_constant__ P problem) {
  const int64_t task =
      ((int64_t{blockIdx.x} * kThreadsPerBlock) + threadIdx.x) / kThreadsPerTask<P>;
  if (task < problem.tasks)
    run_task<ThreadLanes<WarpGroup<kThreadsPerTask<P>>, P::kPerThread>, T>(problem, task);
}

}  // namespace lockstep::models::kernels
