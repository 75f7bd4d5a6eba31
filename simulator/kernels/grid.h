#pragma once

// Runs a CUDA kernel's threads on the host. Blocks run one after another, and the threads of a
// block are fibres, each of which runs until it has to wait for others.
#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>

namespace lockstep::simulator {

inline constexpr int kWarpSize = 32;

/// What a kernel knows as threadIdx, blockIdx, blockDim and gridDim, and where its thread stands
/// among the barriers.
struct ThreadPosition {
  uint3 thread;
  uint3 block;
  uint3 block_size;
  uint3 grid_size;
  int warp;
  int lane;
  /// Two accesses have a barrier of the block, or of their warp, between them if these differ. They
  /// only grow, and `first_phase` is the one in which this block began.
  uint64_t block_phase;
  uint64_t warp_phase;
  uint64_t first_phase;
};

// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it is constant-initialised
extern constinit thread_local ThreadPosition position;

/// Runs `kernel` once for each thread. Throws std::runtime_error if threads wait for each other at
/// different places, and passes on what a thread throws.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

/// From a kernel: waits for the block's other threads, but for those that have returned.
void synchronize_block();
/// The same for the warp's lanes in `mask`.
void synchronize_warp(uint32_t mask);

/// From a kernel: waits for the warp's lanes in `mask`, but for those that have returned, and gives
/// the value that each passed. The result is valid until this thread's next call.
const std::array<uint64_t, kWarpSize>& exchange_in_warp(uint32_t mask, uint64_t value);

}  // namespace lockstep::simulator
