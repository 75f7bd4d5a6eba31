#pragma once

#include <lockstep/ops/kernels/gpu/grid.cuh>

namespace lockstep::models::kernels {

inline constexpr int kMostRowThreads = threads_per_row(kWidestGpuNorm, kNormBackwardPacks);

// The threads along x share a task. Those beyond the last task or channel load zeros and store
// nothing, so that all can take part in the sums.
class RowThreads {
 public:
  static LOCKSTEP_KERNEL unsigned task() { return (blockIdx.x * blockDim.y) + threadIdx.y; }
  static LOCKSTEP_KERNEL int channel(int pack) {
    return static_cast<int>((pack * blockDim.x) + threadIdx.x) * kPack;
  }

  // Calls take turns at two halves of the shared memory, so each needs only one barrier.
  template <int kSize>
  LOCKSTEP_KERNEL Pack<kSize> sum(Pack<kSize> x) {
    LOCKSTEP_UNROLL
    for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= blockDim.x) continue;
      LOCKSTEP_EACH(i, kSize) x.values[i] += __shfl_xor_sync(~0U, x.values[i], distance);
    }
    if (blockDim.x <= kWarp) return x;

    constexpr int kHalf = kMostRowThreads / kWarp * kSize;
    __shared__ Shared<2 * kHalf> of_warps;
    const int first = turn_++ % 2 * kHalf;
    if (threadIdx.x % kWarp == 0) of_warps.store(first + (threadIdx.x / kWarp * kSize), x);
    __syncthreads();
    Pack<kSize> total{};
    LOCKSTEP_KEEP_LOOP
    for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp)
      total = total + of_warps.template load<kSize>(first + (warp * kSize));
    return total;
  }

 private:
  unsigned turn_ = 0;
};

}  // namespace lockstep::models::kernels
