#include "job.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <optional>
#include <set>
#include <system_error>

namespace lockstep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

// The survivors of a failure have this long to report it and go.
constexpr std::chrono::seconds kGrace{7};

sigset_t held_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGCHLD}) sigaddset(&signals, signal);
  return signals;
}

pid_t start(const Command& command, int signal_when_orphaned) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;
  // In a session of its own, it does not get the terminal's Ctrl-C, which would kill it unsaved.
  setsid();
  prctl(PR_SET_PDEATHSIG, signal_when_orphaned);
  const sigset_t signals = held_signals();
  sigprocmask(SIG_UNBLOCK, &signals, nullptr);
  for (const auto& [name, value] : command.variables) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments;
  for (const std::string& argument : command.arguments)
    arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  std::cerr << "lockstep-run: cannot run " + command.arguments[0] + ": " + std::strerror(errno) +
                   ".\n";
  _exit(2);
}

}  // namespace

void hold_signals() {
  const sigset_t signals = held_signals();
  sigprocmask(SIG_BLOCK, &signals, nullptr);
}

Outcome run_job(const std::vector<Command>& commands) {
  // mpirun needs a signal that it can catch, to take its ranks along. A rank would only save.
  const int fatal = commands[0].variables.contains("RANK") ? SIGKILL : SIGTERM;
  std::set<pid_t> running;
  for (const Command& command : commands) running.insert(start(command, fatal));
  const auto signal_all = [&](int signal) {
    for (const pid_t child : running) kill(child, signal);
  };

  Outcome outcome;
  std::optional<Clock::time_point> deadline;
  const sigset_t signals = held_signals();
  while (!running.empty()) {
    constexpr timespec kTick{.tv_sec = 0, .tv_nsec = 200'000'000};
    const int signal = sigtimedwait(&signals, nullptr, &kTick);
    if (signal == SIGINT && outcome.asked_to_stop) {
      signal_all(fatal);
    } else if (signal > 0 && signal != SIGCHLD) {
      std::cerr
          << "lockstep-run: asking the ranks to save and stop. Ctrl-C now ends them unsaved.\n";
      outcome.asked_to_stop = true;
      signal_all(SIGUSR1);
    }
    int raw = 0;
    for (pid_t child = 0; (child = waitpid(-1, &raw, WNOHANG)) > 0;) {
      const int status = WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw);
      if (running.erase(child) == 0 || outcome.status != 0 || status == 0) continue;
      outcome.status = status;
      deadline = Clock::now() + kGrace;
    }
    if (deadline && Clock::now() > *deadline) signal_all(SIGKILL);
  }
  return outcome;
}

}  // namespace lockstep::launcher
