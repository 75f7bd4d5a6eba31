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
#include <utility>

namespace lockstep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

// The survivors of a failure have this long to report it and go.
constexpr std::chrono::seconds kGrace{7};

// One Ctrl-C can arrive twice, as through `timeout`, which signals its child and its group.
constexpr std::chrono::milliseconds kSameInterrupt{300};

sigset_t set_of(std::initializer_list<int> members) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : members) sigaddset(&signals, signal);
  return signals;
}

sigset_t stop_signals() {
  sigset_t signals = set_of({SIGINT, SIGTERM, SIGUSR1});
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it
  return signals;
}

bool is_mpirun(const Command& command) { return !command.variables.contains("RANK"); }

// A rank would only save on SIGTERM. mpirun passes this one on, and so takes its ranks along.
int fatal_signal(const Command& command) { return is_mpirun(command) ? SIGUSR2 : SIGKILL; }

pid_t start(const Command& command) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;
  // In a session of its own, it does not get the terminal's Ctrl-C, which would kill it unsaved.
  setsid();
  prctl(PR_SET_PDEATHSIG, fatal_signal(command));
  // Schedulers signal every process of a job. On any of these, mpirun would kill its ranks before
  // they have saved. It unblocks them for the ranks.
  const sigset_t blocked =
      is_mpirun(command) ? set_of({SIGINT, SIGTERM, SIGHUP, SIGPIPE}) : set_of({});
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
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
  for (const sigset_t& signals : {stop_signals(), set_of({SIGCHLD, SIGPIPE})})
    sigprocmask(SIG_BLOCK, &signals, nullptr);
}

bool sleep_unless_stopped(std::chrono::seconds duration) {
  const sigset_t signals = stop_signals();
  const timespec length{.tv_sec = duration.count(), .tv_nsec = 0};
  return sigtimedwait(&signals, nullptr, &length) < 0;
}

Outcome run_job(const std::vector<Command>& commands) {
  std::set<pid_t> running;
  for (const Command& command : commands) running.insert(start(command));
  const auto signal_all = [&](int signal) {
    for (const pid_t child : running) kill(child, signal);
  };

  Outcome outcome;
  std::optional<Clock::time_point> deadline;
  Clock::time_point asked;
  sigset_t signals = stop_signals();
  sigaddset(&signals, SIGCHLD);
  while (!running.empty()) {
    constexpr timespec kTick{.tv_sec = 0, .tv_nsec = 200'000'000};
    const int signal = sigtimedwait(&signals, nullptr, &kTick);
    if (signal == SIGINT && outcome.asked_to_stop && Clock::now() - asked > kSameInterrupt) {
      signal_all(fatal_signal(commands[0]));
      deadline = Clock::now() + kGrace;
    } else if (signal > 0 && signal != SIGCHLD) {
      signal_all(SIGUSR1);
      if (!std::exchange(outcome.asked_to_stop, true)) {
        asked = Clock::now();
        std::cerr
            << "lockstep-run: asking the ranks to save and stop. Ctrl-C now ends them unsaved.\n";
      }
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
