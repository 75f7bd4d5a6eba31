#pragma once

#include <chrono>

#include <lockstep/launcher/run/plan.h>

namespace lockstep::launcher {

struct Outcome {
  /// That of the first rank to fail, or else 75 if some have stopped. A rank that a signal killed
  /// has 128 plus that signal.
  int status = 0;
  bool asked_to_stop = false;
};

/// From now on the signals that stop a job wait until one of the functions below takes them.
void hold_signals();

/// Starts the ranks, and waits until they and all that they started have ended. The first signal is
/// passed on as SIGUSR1, so that they can save, and a second Ctrl-C ends them at once.
Outcome run_job(const std::vector<Command>& ranks);

/// Returns false as soon as a signal asks to stop.
bool sleep_unless_stopped(std::chrono::seconds duration);

}  // namespace lockstep::launcher
