#include "stop_signals.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include <lockstep/comm/control/file_stalls.h>
#include <lockstep/comm/control/fork.h>

// UCX, which MPI loads, installs a handler for SIGHUP before `main` and before any constructor of
// ours. The only code of a library that runs earlier is the resolver of an indirect function.
// Nothing is set up then, neither a sanitizer nor lazy binding. So it asks the kernel, through a
// pointer.
extern "C" __attribute__((no_sanitize("address", "thread"))) auto lockstep_resolve_nohup()
    -> bool (*)() {
  struct {
    sighandler_t handler;
    char rest[56];
  } action;
  auto* volatile const call = &syscall;
  const bool ignored =
      call(SYS_rt_sigaction, SIGHUP, nullptr, &action, _NSIG / 8) == 0 && action.handler == SIG_IGN;
  return ignored ? +[] { return true; } : +[] { return false; };
}

namespace lockstep {

using detail::stop_signalled;

__attribute__((visibility("hidden"), ifunc("lockstep_resolve_nohup"))) bool started_under_nohup();

StopSignals::StopSignals() {
  stop_signalled = false;
  struct sigaction ours{};
  ours.sa_handler = [](int signal) {
    if (signal != SIGPIPE) stop_signalled = true;
  };
  ours.sa_flags = SA_RESTART;
  std::map<int, struct sigaction> earlier;
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT, SIGHUP, SIGPIPE}) {
    if (signal != SIGHUP || !started_under_nohup()) sigaction(signal, &ours, &earlier[signal]);
  }
  // A forked child, such as a loader's worker, has nothing to save, so a signal has to end it.
  const auto in_child = std::make_shared<detail::InForkedChild>([earlier, ours] {
    for (const auto& [signal, action] : earlier) {
      struct sigaction now{};
      sigaction(signal, nullptr, &now);
      if (now.sa_handler == ours.sa_handler) sigaction(signal, &action, nullptr);
    }
  });
  handlers_ = detail::defer([earlier, in_child] {
    if (in_child->has_run()) return;
    // The launcher's signal reaches the ranks one by one, and must not kill one that is already
    // leaving. Nor must its last words, if their reader has gone.
    const bool leaving = stop_signalled.exchange(false);
    for (const auto& [signal, action] : earlier) {
      if (!leaving || (signal != SIGUSR1 && signal != SIGPIPE)) sigaction(signal, &action, nullptr);
    }
  });
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is true only of a live one
bool StopSignals::received(const ProcessGroup& group, Site site) const {
  const bool anywhere = group.any(stop_signalled, site);
  if (anywhere) stop_signalled = true;
  return anywhere;
}

bool StopSignals::pending() { return detail::asked_to_stop(); }

}  // namespace lockstep
