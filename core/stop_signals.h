#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>

namespace lockstep {

/// The exit status of a run that a signal stopped after it had saved: EX_TEMPFAIL, "try again".
inline constexpr int kStoppedBySignal = 75;

/// While it lives, SIGUSR1, SIGTERM, SIGINT and SIGHUP only ask the run to stop, and output whose
/// reader has gone is dropped. Under nohup, SIGHUP stays ignored. lockstep touches no signal
/// otherwise. Make it before `init_process_group`, so that an early signal is kept too. A forked
/// child gets the earlier handlers back.
class LOCKSTEP_API StopSignals {
 public:
  StopSignals();

  /// Collective. Whether any rank has had one of the signals.
  bool received(const ProcessGroup& group, Site = Site::current()) const;
  /// Not collective, for cutting a long wait short. It tells of this rank's signal at once, and of
  /// another's within a moment.
  static bool pending();

 private:
  Scope handlers_;
};

}  // namespace lockstep
