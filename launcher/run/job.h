#pragma once

#include <chrono>

#include <lockstep/launcher/run/plan.h>

namespace lockstep::launcher {

struct Outcome {
  /// The first status that was not 0. A process that a signal killed has 128 plus that signal.
  int status = 0;
  bool asked_to_stop = false;
};

/// From now on the signals that stop a job wait until one of the functions below takes them.
void hold_signals();

/// Starts the commands and waits for them all. The first signal is passed on as SIGUSR1, so that
/// the ranks can save, and a second Ctrl-C ends them at once.
Outcome run_job(const std::vector<Command>& commands);

/// Returns false as soon as a signal asks to stop.
bool sleep_unless_stopped(std::chrono::seconds duration);

}  // namespace lockstep::launcher
