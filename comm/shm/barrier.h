#pragma once

#include <atomic>
#include <cstdint>

#include <lockstep/comm/control/alarm.h>

namespace lockstep::detail {

/// A number that one process raises and others wait for. It lives in shared memory, and starts at
/// 0.
class SharedCounter {
 public:
  void set(uint32_t value);
  /// Spins briefly, then sleeps. Throws if the alarm is raised.
  void wait_for(uint32_t value, const Alarm& alarm);
  uint32_t get() const { return value_; }

 private:
  std::atomic<uint32_t> value_;
  std::atomic<uint32_t> sleepers_;
};

/// A barrier between processes. It lives in shared memory, and all zeros is its initial state.
class SharedBarrier {
 public:
  void wait(int size, const Alarm& alarm);

 private:
  alignas(64) std::atomic<uint32_t> arrived_;
  SharedCounter generation_;
};

}  // namespace lockstep::detail
