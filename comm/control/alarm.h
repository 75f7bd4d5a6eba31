#pragma once

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>

#include <lockstep/comm/control/messages.h>

namespace lockstep::detail {

/// Says that the job has failed, and why. Whoever waits for another rank polls it.
/// The first reason stands, and it is never cleared.
class Alarm {
 public:
  /// Returns false if it was raised before.
  bool raise(const std::string& reason, bool bad_input) {
    const std::scoped_lock lock(mutex_);
    if (raised_) return false;
    reason_ = reason;
    bad_input_ = bad_input;
    raised_ = true;
    return true;
  }

  bool raised() const { return raised_; }
  /// Once it is raised: the exit status that every rank should have.
  int status() const { return bad_input_ ? 2 : 1; }

  /// Throws if it is raised. The job's report has been printed by then, on some rank.
  void check() const {
    if (!raised_) return;
    if (bad_input_) throw Shared<std::invalid_argument>(reason_, false);
    throw Shared<std::runtime_error>(reason_, false);
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> raised_ = false;
  std::string reason_;
  bool bad_input_ = false;
};

}  // namespace lockstep::detail
