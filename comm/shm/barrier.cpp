#include "barrier.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include <climits>

namespace lockstep::detail {
namespace {

// Waking from a sleep costs tens of microseconds, which is most of a small collective. But a rank
// that spins may be using the very core that the late one needs, so it yields, and not for long.
constexpr int kBusySpins = 2000;
constexpr std::chrono::microseconds kYieldingSpin{300};
constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 50'000'000};

}  // namespace

void SharedCounter::set(uint32_t value) {
  value_ = value;
  if (sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX);
}

void SharedCounter::wait_for(uint32_t value, const Alarm& alarm) {
  for (int spin = 0; spin < kBusySpins; ++spin) {
    if (value_ == value) return;
  }
  const auto bedtime = std::chrono::steady_clock::now() + kYieldingSpin;
  while (value_ != value && std::chrono::steady_clock::now() < bedtime) sched_yield();
  for (uint32_t seen = value_; seen != value; seen = value_) {
    alarm.check();
    ++sleepers_;
    syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &kLongestSleep);
    --sleepers_;
  }
}

void SharedBarrier::wait(int size, const Alarm& alarm) {
  const uint32_t next = generation_.get() + 1;
  if (++arrived_ < static_cast<uint32_t>(size)) return generation_.wait_for(next, alarm);
  arrived_.store(0, std::memory_order_relaxed);
  generation_.set(next);
}

}  // namespace lockstep::detail
