#pragma once

#include <thread>

#include <lockstep/core/stop_signals.h>

namespace lockstep::trainer {

/// What a stop signal does to a command. It ends the process on every rank within a moment, with
/// status 75, since whatever a command writes is safe against a kill. Only training has something
/// to lose, and so takes the signals over.
class Signals {
 public:
  Signals();

  /// Only rank 0 says that the job was stopped.
  void set_rank(int rank) { speaks_ = rank == 0; }
  /// From now on a signal only asks the caller to stop. All ranks call it just after a collective.
  const StopSignals& take_over();
  /// Does not return if a signal is about to end the process. An error that it caused is then not
  /// reported.
  void let_signal_end_process();

 private:
  void watch(const std::stop_token& taken_over) const;

  StopSignals stop_;
  std::atomic<bool> speaks_ = true;
  std::jthread watcher_;
};

}  // namespace lockstep::trainer
