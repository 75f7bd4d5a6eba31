#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace lockstep::simulator {

/// Counters by name, in a fixed amount of memory. Long names are cut.
template <size_t kEntries, size_t kNameBytes, class Counter = std::atomic<int64_t>>
class NamedCounters {
 public:
  /// A new counter. Once the table is full, the last one is shared.
  Counter& add(const std::string& name) {
    const size_t index = size_++;
    if (index >= kEntries) return entries_.back().counter;
    name.copy(entries_[index].name.data(), kNameBytes - 1);
    return entries_[index].counter;
  }

  /// In the order of their names, which may repeat.
  std::multimap<std::string, const Counter*> read() const {
    std::multimap<std::string, const Counter*> counters;
    for (const Entry& entry : entries_) {
      if (entry.name[0] != 0) counters.emplace(entry.name.data(), &entry.counter);
    }
    return counters;
  }

 private:
  struct Entry {
    std::array<char, kNameBytes> name;
    Counter counter;
  };

  std::atomic<size_t> size_;
  std::array<Entry, kEntries> entries_;
};

struct KernelCounts {
  void count_launch(int64_t warps) {
    ++launches;
    int64_t most = most_warps;
    while (warps > most && !most_warps.compare_exchange_weak(most, warps)) {
    }
  }

  std::atomic<int64_t> launches;
  std::atomic<int64_t> most_warps;
};

/// What one rank has done. It lives in a mapped file that starts as zeros, so it is complete
/// however the rank ends, by SIGKILL too.
struct Report {
  /// Of cudaMalloc, which includes what LibTorch's allocator has cached.
  std::atomic<int64_t> peak_bytes;
  /// Of the tensors alone.
  std::atomic<int64_t> peak_allocated_bytes;
  std::atomic<int64_t> launches;
  std::atomic<int64_t> host_syncs;
  std::atomic<int64_t> collectives;
  std::atomic<int64_t> pageable_uploads;
  /// The sizes of all arguments and results of the operators and kernels.
  std::atomic<int64_t> operator_bytes;
  /// One bit for each GPU on which it has a context.
  std::atomic<uint64_t> gpus_used;
  NamedCounters<64, 640> faults;
  NamedCounters<2048, 88> operators;
  /// lockstep's own.
  NamedCounters<128, 64, KernelCounts> kernels;
};

/// Maps a rank's report in `folder`, creating it if need be. Without a folder the report is
/// private to this process. The mapping lasts until the process ends.
Report& map_report(const std::filesystem::path& folder, int rank);

}  // namespace lockstep::simulator
