#include "stop_signals.h"

#include <csignal>

#include <lockstep/comm/control/file_stalls.h>
#include <lockstep/core/nohup.h>

namespace lockstep {

using detail::stop_signalled;

StopSignals::StopSignals() {
  stop_signalled = false;
  struct sigaction ours{};
  ours.sa_handler = [](int signal) {
    if (signal != SIGPIPE) stop_signalled = true;
  };
  ours.sa_flags = SA_RESTART;
  std::map<int, struct sigaction> earlier;
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT, SIGHUP, SIGPIPE}) {
    if (signal != SIGHUP || !detail::started_under_nohup())
      sigaction(signal, &ours, &earlier[signal]);
  }
  handlers_ = Scope(nullptr, [earlier](void*) {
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
