#pragma once

// Each problem has a `launch_for`, which picks the kernel that was compiled for its dtypes, and the
// grid. It runs on the host.
#include <lockstep/ops/kernels/gpu/memory.cuh>

namespace lockstep::models::kernels {

template <class P>
struct Launch {
  void (*kernel)(P);
  dim3 grid;
  dim3 block;
};

/// The usual size of a block. Launch bounds keep the compiler to the registers that
/// kResidentThreads leave each other.
inline constexpr int kBlock = 128;
#define LOCKSTEP_GLOBAL(threads) \
  __global__ void __launch_bounds__(threads, kResidentThreads / (threads))

/// Calls `choose` with a value of that type.
template <class Choose>
auto with_type(Type type, const Choose& choose) {
  if (type == Type::fp32) return choose(float{});
  return type == Type::bf16 ? choose(Bf16{}) : choose(Fp16{});
}

/// For a kernel whose threads do not work together.
template <class P>
Launch<P> in_blocks(void (*kernel)(P), int64_t threads) {
  return {kernel, dim3(static_cast<unsigned>(divide_up(threads, kBlock))), dim3(kBlock)};
}

LOCKSTEP_KERNEL unsigned thread_in_grid() { return (blockIdx.x * kBlock) + threadIdx.x; }

/// A thread's place in such a grid, where neighbours have neighbouring channels of the same task.
template <int kSize>
struct ChannelsOfTask {
  LOCKSTEP_KERNEL explicit ChannelsOfTask(unsigned channels)
      : task(thread_in_grid() / (channels / kSize)),
        channel(static_cast<int>(thread_in_grid() % (channels / kSize) * kSize)) {}

  unsigned task;
  int channel;
};

}  // namespace lockstep::models::kernels
