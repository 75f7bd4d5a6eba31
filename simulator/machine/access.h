#pragma once

#include <cstddef>
#include <vector>

namespace lockstep::simulator {

/// The memory that a launch reads or writes: a run of bytes, repeated along any dimensions.
struct Access {
  struct Dimension {
    size_t size;
    size_t stride;  // in bytes
  };

  const void* address;
  size_t run_bytes;
  bool writes;
  std::vector<Dimension> dimensions = {};

  /// Adds a dimension. Add them by growing stride, so that a dense tensor stays one run.
  void repeat(size_t size, size_t stride);

  /// From its first byte to its last.
  size_t span() const;
  size_t bytes() const;
  /// Exact, so two halves of each row of one matrix do not overlap.
  bool overlaps(const Access& other) const;
};

}  // namespace lockstep::simulator
