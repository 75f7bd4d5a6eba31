#pragma once

#include <atomic>

#include <lockstep/comm/control/progress.h>

namespace lockstep::detail {

/// Whether a signal has asked this process to save and stop. A handler may set it.
inline std::atomic<bool> stop_signalled = false;
/// When a watchdog last heard that of another rank, which repeats it every second.
inline std::atomic<Clock::time_point> stop_heard_at = Clock::time_point::min();

/// Whether any rank has had such a signal, as far as this one knows.
inline bool asked_to_stop() {
  return stop_signalled || stop_heard_at.load() > Clock::now() - std::chrono::seconds(3);
}

/// Tells a watchdog of this process's reads and writes that do not return.
class FileStalls {
 public:
  struct Report {
    std::string line;
    /// The job was asked to stop, and cannot get there.
    bool fatal = false;
  };

  /// Called on each tick. It gives a line for each `timeout` that a stall lasts, during which the
  /// other ranks wait for this one.
  std::optional<Report> check(Progress& progress, Seconds timeout, bool stops);

 private:
  Clock::time_point reported_;
};

}  // namespace lockstep::detail
