#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace lockstep::trainer {

/// Says when it is time for a checkpoint, by this rank's clock.
class CheckpointClock {
 public:
  using Clock = std::chrono::steady_clock;

  /// With an interval of 0, no checkpoint is ever due.
  explicit CheckpointClock(double every_s) : interval_(every_s) {}

  /// Call it after each step. It is time if another step like the last would end too late.
  bool is_due() {
    const auto now = Clock::now();
    const Seconds step = now - std::exchange(asked_at_, now);
    return interval_.count() > 0 && now + step - saved_at_ >= interval_ &&
           now - saved_at_ >= kTrainingPerSaving * cost_;
  }

  /// Records a save that has blocked training from `began` until now.
  void saved(Clock::time_point began) {
    asked_at_ = saved_at_ = Clock::now();
    cost_ = saved_at_ - began;
  }

 private:
  using Seconds = std::chrono::duration<double>;

  /// Saving takes a twentieth of the time at most.
  static constexpr int kTrainingPerSaving = 19;

  Seconds interval_;
  Seconds cost_{0};
  Clock::time_point saved_at_ = Clock::now();
  Clock::time_point asked_at_ = saved_at_;
};

}  // namespace lockstep::trainer
