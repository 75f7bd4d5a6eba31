#pragma once

#include <atomic>

#include <lockstep/comm/control/progress.h>

namespace lockstep::detail {

/// Whether a signal has asked this process to save and stop. A handler may set it.
inline std::atomic<bool> stop_signalled = false;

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
  std::optional<Report> check(Progress& progress, Seconds timeout, bool asked_to_stop);

 private:
  Clock::time_point reported_;
};

}  // namespace lockstep::detail
