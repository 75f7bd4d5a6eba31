#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/control/fork.h>

namespace lockstep::detail {

/// Zeroed memory that all ranks of one host have mapped, with an equal region for each.
/// What a forked child writes to it never reaches the ranks.
class Segment {
 public:
  /// Collective. Null on every rank if any rank cannot have it: /dev/shm is short of space, or the
  /// ranks do not share one. It has no name once this returns, so a crash leaves nothing behind.
  static std::shared_ptr<Segment> create(ControlChannel& channel, size_t region_bytes);

  /// Takes over the mapping at `base`, and `fd`, which is its file or -1.
  Segment(std::byte* base, size_t region_bytes, int regions, int fd);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* region(int rank) const { return base_ + (rank * region_bytes_); }
  size_t region_bytes() const { return region_bytes_; }

 private:
  void stop_sharing();

  std::byte* base_;
  size_t region_bytes_;
  int regions_;
  int fd_;
  std::optional<InForkedChild> in_child_;
};

}  // namespace lockstep::detail
