#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace lockstep::simulator {

/// Counters by name, in a fixed amount of memory. Long names are cut.
template <size_t kEntries, size_t kNameBytes>
class NamedCounters {
 public:
  /// A new counter. Once the table is full, the last one is shared.
  std::atomic<int64_t>& add(const std::string& name) {
    const size_t index = size_++;
    if (index >= kEntries) return entries_.back().count;
    name.copy(entries_[index].name.data(), kNameBytes - 1);
    return entries_[index].count;
  }

  /// Those that have counted something.
  std::map<std::string, int64_t> read() const {
    std::map<std::string, int64_t> counts;
    for (const Entry& entry : entries_) {
      if (entry.count > 0) counts[entry.name.data()] += entry.count;
    }
    return counts;
  }

 private:
  struct Entry {
    std::array<char, kNameBytes> name;
    std::atomic<int64_t> count;
  };

  std::atomic<size_t> size_;
  std::array<Entry, kEntries> entries_;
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
};

/// Maps a rank's report in `folder`, creating it if need be. Without a folder the report is
/// private to this process. The mapping lasts until the process ends.
Report& map_report(const std::filesystem::path& folder, int rank);

}  // namespace lockstep::simulator
