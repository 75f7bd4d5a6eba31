#pragma once

#include <cstddef>
#include <memory>

#include <lockstep/comm/control/channel.h>

namespace lockstep::detail {

/// Zeroed memory that all ranks of one host have mapped, with an equal region for each.
class Segment {
 public:
  /// Collective. Null on every rank if any rank cannot have it: /dev/shm is short of space, or the
  /// ranks do not share one. It has no name once this returns, so a crash leaves nothing behind.
  static std::shared_ptr<Segment> create(ControlChannel& channel, size_t region_bytes);

  Segment(std::byte* base, size_t region_bytes, int regions)
      : base_(base), region_bytes_(region_bytes), regions_(regions) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* region(int rank) const { return base_ + (rank * region_bytes_); }
  size_t region_bytes() const { return region_bytes_; }

 private:
  std::byte* base_;
  size_t region_bytes_;
  int regions_;
};

}  // namespace lockstep::detail
