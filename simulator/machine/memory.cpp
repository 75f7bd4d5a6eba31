#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <utility>

#include <lockstep/simulator/machine/gpus.h>

namespace lockstep::simulator {
namespace {

struct Allocation {
  size_t bytes;
  int gpu;
  bool mapped_here;
};

struct Allocations {
  std::mutex mutex;
  std::map<const char*, Allocation> by_address;
  std::array<int64_t, kMostGpus> used{};
};

}  // namespace

void* allocate(size_t bytes, int gpu) {
  auto& all = immortal<Allocations>();
  const std::scoped_lock lock(all.mutex);
  if (gpu != kPinned && std::cmp_greater(bytes, settings().memory_bytes - all.used[gpu])) {
    return nullptr;
  }
  auto* address = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (address == MAP_FAILED) return nullptr;
  if (gpu != kPinned) {
    address += kGpuAddressBit;
    all.used[gpu] += static_cast<int64_t>(bytes);
    report().peak_bytes = std::max(report().peak_bytes.load(), all.used[gpu]);
  }
  all.by_address[address] = {bytes, gpu, true};
  return address;
}

void pin(void* address, size_t bytes) {
  auto& all = immortal<Allocations>();
  const std::scoped_lock lock(all.mutex);
  all.by_address[static_cast<char*>(address)] = {bytes, kPinned, false};
}

bool release(void* address) {
  auto& all = immortal<Allocations>();
  const std::scoped_lock lock(all.mutex);
  const auto node = all.by_address.extract(static_cast<char*>(address));
  if (!node) return false;
  const auto [bytes, gpu, mapped_here] = node.mapped();
  if (gpu != kPinned) all.used[gpu] -= static_cast<int64_t>(bytes);
  if (mapped_here) munmap(on_host(address), bytes);
  return true;
}

std::optional<int> owner_of(const void* address) {
  auto& all = immortal<Allocations>();
  const std::scoped_lock lock(all.mutex);
  const auto after = all.by_address.upper_bound(static_cast<const char*>(address));
  if (after == all.by_address.begin()) return {};
  const auto& [begin, allocation] = *std::prev(after);
  if (address >= begin + allocation.bytes) return {};
  return allocation.gpu;
}

int64_t free_bytes(int gpu) {
  auto& all = immortal<Allocations>();
  const std::scoped_lock lock(all.mutex);
  return settings().memory_bytes - all.used[gpu];
}

void clear(void* address, size_t bytes) {
  constexpr size_t kPage = 4096;
  auto* const begin = static_cast<char*>(on_host(address));
  const size_t head = -reinterpret_cast<uintptr_t>(begin) % kPage;
  if (bytes < head + kPage) {
    std::memset(begin, 0, bytes);
    return;
  }
  const size_t pages = (bytes - head) / kPage * kPage;
  std::memset(begin, 0, head);
  madvise(begin + head, pages, MADV_DONTNEED);
  std::memset(begin + head + pages, 0, bytes - head - pages);
}

}  // namespace lockstep::simulator
