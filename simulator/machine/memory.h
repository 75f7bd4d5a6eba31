#pragma once

// GPU memory is host memory under another address. A GPU address has a bit set that no host
// address has, so host code that reads through it crashes, as it would on real hardware.
#include <cstdint>
#include <optional>

namespace lockstep::simulator {

inline constexpr uintptr_t kGpuAddressBit = uintptr_t{1} << 52;

inline bool is_gpu_address(const void* address) {
  return (reinterpret_cast<uintptr_t>(address) & kGpuAddressBit) != 0;
}

/// Where the bytes really are. A host address stays as it is.
template <class T>
T* on_host(T* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) & ~kGpuAddressBit);
}

/// Stands for page-locked host memory where a GPU's index is expected.
inline constexpr int kPinned = -1;

/// Memory on a GPU, or pinned. Null if that GPU is full. Untouched pages cost the host nothing.
void* allocate(size_t bytes, int gpu);
/// Makes host memory that exists already count as pinned.
void pin(void* address, size_t bytes);
/// Undoes either. False if there is no such allocation.
bool release(void* address);

/// The GPU whose memory this is, or kPinned, or nothing for pageable host memory.
std::optional<int> owner_of(const void* address);
int64_t free_bytes(int gpu);

/// Zeroes memory of any kind. On a GPU it hands whole pages back to the system.
void clear(void* address, size_t bytes);

}  // namespace lockstep::simulator
