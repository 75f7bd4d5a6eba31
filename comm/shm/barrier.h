#pragma once

#include <atomic>
#include <cstdint>

#include <lockstep/comm/control/alarm.h>

namespace lockstep::detail {

/// A barrier between processes. It lives in shared memory, and all zeros is its initial state.
class SharedBarrier {
 public:
  /// Returns the rank that arrived last. Spins briefly, then sleeps. Throws if the alarm is raised.
  int wait(int rank, int size, const Alarm& alarm);

 private:
  alignas(64) std::atomic<uint32_t> arrived_;
  std::atomic<uint32_t> generation_;
  std::atomic<uint32_t> sleepers_;
  std::atomic<int> last_;
};

}  // namespace lockstep::detail
