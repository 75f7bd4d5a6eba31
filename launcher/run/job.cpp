#include "job.h"

#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

#include <lockstep/launcher/run/supervisor.h>

namespace lockstep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

// One Ctrl-C can arrive twice, as through `timeout`, which signals its child and its group.
constexpr std::chrono::milliseconds kSameInterrupt{300};

sigset_t stop_signals(std::initializer_list<int> others = {}) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) sigaddset(&signals, signal);
  for (const int signal : others) sigaddset(&signals, signal);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it
  return signals;
}

}  // namespace

void hold_signals() {
  const sigset_t signals = stop_signals({SIGCHLD, SIGTSTP, SIGPIPE});
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  // A parent that ignores SIGCHLD passes that on, and no child could then be waited for.
  std::signal(SIGCHLD, SIG_DFL);
}

bool sleep_unless_stopped(std::chrono::seconds duration) {
  const sigset_t signals = stop_signals();
  const timespec length{.tv_sec = duration.count(), .tv_nsec = 0};
  return sigtimedwait(&signals, nullptr, &length) < 0;
}

Outcome run_job(const std::vector<Command>& ranks) {
  const pid_t supervisor = start_supervisor(ranks);
  const sigset_t signals = stop_signals({SIGCHLD, SIGTSTP});
  bool asked_to_stop = false;
  Clock::time_point asked;
  while (true) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGCHLD) {
      siginfo_t child{};
      waitid(P_PID, supervisor, &child, WEXITED | WNOHANG);
      if (child.si_pid != 0) return {exit_status(child), asked_to_stop};
    } else if (signal == SIGTSTP) {
      kill(supervisor, SIGTSTP);
      raise(SIGSTOP);
      kill(supervisor, SIGCONT);
    } else if (signal == SIGINT && asked_to_stop && Clock::now() - asked > kSameInterrupt) {
      kill(supervisor, kKillRanks);
    } else if (signal > 0) {
      if (!asked_to_stop) {
        asked_to_stop = true;
        asked = Clock::now();
        // On a terminal, the cursor stands at the end of the progress line.
        std::cerr << std::string(isatty(STDERR_FILENO) != 0 ? "\n" : "") +
                         "lockstep-run: asking the ranks to save and stop. Ctrl-C now ends them "
                         "unsaved.\n";
      }
      kill(supervisor, SIGUSR1);
    }
  }
}

}  // namespace lockstep::launcher
