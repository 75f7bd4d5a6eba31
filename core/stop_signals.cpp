#include "stop_signals.h"

#include <atomic>
#include <csignal>

namespace lockstep {
namespace {

std::atomic<bool> signalled = false;  // A handler can reach nothing but a global.

}  // namespace

StopSignals::StopSignals() {
  signalled = false;
  struct sigaction ours{};
  ours.sa_handler = [](int) { signalled = true; };
  ours.sa_flags = SA_RESTART;
  std::map<int, struct sigaction> earlier;
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) sigaction(signal, &ours, &earlier[signal]);
  handlers_ = Scope(nullptr, [earlier](void*) {
    // The signal reaches the ranks one by one, and must not kill one that is already leaving.
    for (const auto& [signal, action] : earlier) {
      if (!signalled || signal != SIGUSR1) sigaction(signal, &action, nullptr);
    }
  });
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it is true only of a live one
bool StopSignals::received(const ProcessGroup& group, Site site) const {
  const bool anywhere = group.any(signalled, site);
  if (anywhere) signalled = true;
  return anywhere;
}

}  // namespace lockstep
