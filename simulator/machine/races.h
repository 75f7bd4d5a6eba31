#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>

#include <lockstep/simulator/machine/access.h>

namespace lockstep::simulator {

/// A vector clock: for each stream, how many of its launches are known to come earlier.
class VectorClock {
 public:
  uint64_t of(size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }
  /// Counts one more launch of a stream, and returns its number.
  uint64_t tick(size_t stream);
  void raise(size_t stream, uint64_t count);
  void merge(const VectorClock& other);

 private:
  std::vector<uint64_t> counts_;
};

/// Finds two launches on different streams that use the same bytes, one of them to write, when
/// nothing orders them. It goes by the order that the program has asked for, and not by what
/// happened to finish first. It is not thread-safe.
class RaceDetector {
 public:
  /// Checks a launch against the earlier ones and remembers it. `clock` includes the launch itself,
  /// and `name` must live for ever. Returns a description of each race.
  std::vector<std::string> launch(size_t stream, const VectorClock& clock, std::string_view name,
                                  std::vector<Access> accesses);

  /// LibTorch's allocator has handed these bytes to a new tensor. `finished` is all that it had
  /// seen finish by then, which is how it honours `record_stream`.
  void allocated(const void* address, size_t bytes, const VectorClock& finished);
  void freed(const void* address);
  /// The bytes of all tensors that are alive.
  int64_t allocated_bytes() const { return allocated_bytes_; }

  /// Forgets the launches that every future one comes after.
  void forget(const VectorClock& finished);

 private:
  struct Launch {
    uint64_t number;  // on its stream
    uint64_t serial;  // among all launches
    std::string_view name;
    std::vector<Access> accesses;
  };
  struct Block {
    size_t bytes;
    uint64_t serial;
    VectorClock finished;
  };

  const Block* block_at(const void* address) const;

  uint64_t serial_ = 0;
  int64_t allocated_bytes_ = 0;
  std::map<size_t, std::deque<Launch>> history_;
  std::map<const char*, Block> blocks_;
};

}  // namespace lockstep::simulator
