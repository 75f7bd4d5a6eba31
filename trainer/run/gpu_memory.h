#pragma once

#include <ATen/DeviceAccelerator.h>

namespace lockstep::trainer {

/// In bytes, as LibTorch's allocator counts them.
struct GpuMemory {
  /// The tensors.
  c10::CachingAllocator::Stat allocated;
  /// Those and the allocator's cache.
  c10::CachingAllocator::Stat reserved;
};

inline GpuMemory gpu_memory(c10::Device gpu) {
  const auto stats = at::accelerator::getDeviceStats(gpu.index());
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {stats.allocated_bytes[kAll], stats.reserved_bytes[kAll]};
}

}  // namespace lockstep::trainer
