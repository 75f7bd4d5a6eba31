#pragma once

// Finds races inside a block. It goes by the barriers that lie between two accesses, and not by the
// order in which the fibres happened to run. A shuffle is no barrier, and neither is a __syncwarp
// of only some lanes.
#include <cstdint>

namespace lockstep::simulator {

/// The last write of four bytes of shared memory, and the reads since then. It starts as zeros.
class SharedWord {
 public:
  /// From a kernel. They throw std::runtime_error for a race, and for a read that no write of this
  /// block came before.
  void read();
  void write();

 private:
  /// One or more accesses between the same barriers.
  struct Accesses {
    static Accesses now();
    bool races_with(const Accesses& later) const;

    uint64_t block_phase;
    uint64_t warp_phase;
    /// They are kSeveral if the accesses differ in them.
    int16_t warp;
    int16_t lane;
  };
  static constexpr int16_t kSeveral = -1;

  Accesses write_;
  Accesses reads_;
};

}  // namespace lockstep::simulator
