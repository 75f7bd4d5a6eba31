#pragma once

#include <sys/types.h>

#include <csignal>

#include <lockstep/launcher/run/plan.h>

namespace lockstep::launcher {

/// The supervisor takes this signal to kill the ranks. It also gets it when its parent dies.
inline constexpr int kKillRanks = SIGUSR2;
/// The exit status of a rank that has saved and stopped.
inline constexpr int kStopped = 75;

/// Forks the process that starts the ranks, and that exits with the job's status once nothing of
/// the job is left. SIGTSTP and SIGCONT suspend and continue the ranks. SIGUSR1, SIGINT and SIGTERM
/// ask them to save and stop, and the caller must have blocked those.
///
/// It is a process of its own so that it can clear up after a launcher that was killed.
pid_t start_supervisor(const std::vector<Command>& ranks);

/// An exit code as it is, or 128 plus the signal that killed the process.
int exit_status(const siginfo_t& child);

}  // namespace lockstep::launcher
