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

int SharedBarrier::wait(int rank, int size, const Alarm& alarm) {
  const uint32_t generation = generation_;
  if (++arrived_ == static_cast<uint32_t>(size)) {
    arrived_.store(0, std::memory_order_relaxed);
    last_.store(rank, std::memory_order_relaxed);
    ++generation_;
    if (sleepers_ > 0) syscall(SYS_futex, &generation_, FUTEX_WAKE, INT_MAX);
    return rank;
  }
  for (int spin = 0; spin < kBusySpins; ++spin) {
    if (generation_ != generation) return last_;
  }
  const auto bedtime = std::chrono::steady_clock::now() + kYieldingSpin;
  while (generation_ == generation && std::chrono::steady_clock::now() < bedtime) sched_yield();
  while (generation_ == generation) {
    alarm.check();
    ++sleepers_;
    syscall(SYS_futex, &generation_, FUTEX_WAIT, generation, &kLongestSleep);
    --sleepers_;
  }
  return last_;
}

}  // namespace lockstep::detail
