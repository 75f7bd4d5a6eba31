#include "supervisor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <optional>
#include <set>
#include <system_error>

namespace lockstep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

// The survivors of a failure have this long to report it and go, and so has what a job leaves.
constexpr std::chrono::seconds kGrace{7};

pid_t fork_or_throw() {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  return child;
}

pid_t start_rank(const Command& command, bool reads_input) {
  const pid_t child = fork_or_throw();
  // Both sides make the group, so that it exists whichever of them runs first.
  setpgid(child, child);
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (!reads_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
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

// Whether there is such a child. If it has ended, `found` describes it, and it is not yet reaped.
bool look_for_child(idtype_t kind, pid_t process, siginfo_t& found) {
  found = {};
  return waitid(kind, process, &found, WEXITED | WNOHANG | WNOWAIT) == 0;
}

std::vector<pid_t> children() {
  std::vector<pid_t> own;
  siginfo_t found;
  if (!look_for_child(P_ALL, 0, found)) return own;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", unreadable)) {
    const std::string name = entry.path().filename();
    pid_t process = 0;
    std::from_chars(name.data(), name.data() + name.size(), process);
    if (process > 0 && look_for_child(P_PID, process, found)) own.push_back(process);
  }
  return own;
}

class Supervisor {
 public:
  Supervisor() {
    sigfillset(&signals_);
    sigprocmask(SIG_SETMASK, &signals_, nullptr);
    // In a session of their own, the ranks do not get the terminal's Ctrl-C.
    setsid();
    // Whatever a rank starts becomes our child when its parent ends, even a daemon.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, kKillRanks);
  }

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // It ends all that is left: ranks past their deadline, and what the ranks have started.
  ~Supervisor() {
    signal_ranks(SIGKILL);
    if (!deadline_) deadline_ = Clock::now() + kGrace;
    std::set<pid_t> asked;
    for (bool some_left = true; some_left;) {
      some_left = false;
      for (const pid_t child : children()) {
        const int signal = is_overdue() ? SIGKILL : (asked.insert(child).second ? SIGTERM : 0);
        some_left |= kill(child, signal) == 0;
      }
      if (some_left) take_signal();
      while (waitpid(-1, nullptr, WNOHANG) > 0) continue;
    }
  }

  int run(const std::vector<Command>& ranks) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank)
      running_[start_rank(ranks[rank], rank == 0)] = {.number = rank};
    while (!running_.empty() && !is_overdue()) {
      take_signal();
      reap();
    }
    return running_.empty() || has_failed() ? status_ : 128 + SIGKILL;
  }

 private:
  struct Rank {
    int number = 0;
    /// The request to save has killed a wrapper script, and the program that it ran stands for it.
    bool lost_wrapper = false;
  };

  bool is_overdue() const { return deadline_ && Clock::now() >= *deadline_; }
  bool has_failed() const { return status_ != 0 && status_ != kStopped; }

  void signal_ranks(int signal) const {
    for (const auto& [group, rank] : running_) kill(-group, signal);
  }

  void take_signal() {
    constexpr timespec kTick{.tv_sec = 0, .tv_nsec = 100'000'000};
    const int signal = sigtimedwait(&signals_, nullptr, &kTick);
    if (signal == kKillRanks) deadline_ = Clock::now();
    if (signal == SIGTSTP) signal_ranks(SIGSTOP);
    if (signal == SIGCONT) signal_ranks(SIGCONT);
    if (signal == SIGUSR1 || signal == SIGINT || signal == SIGTERM) {
      asked_to_stop_ = true;
      signal_ranks(SIGUSR1);
    }
  }

  void reap() {
    for (siginfo_t child; look_for_child(P_ALL, 0, child) && child.si_pid != 0;) {
      const pid_t group = running_.contains(child.si_pid) ? child.si_pid : getpgid(child.si_pid);
      waitpid(child.si_pid, nullptr, 0);
      const auto rank = running_.find(group);
      if (rank == running_.end() || (child.si_pid != group && !rank->second.lost_wrapper)) continue;
      const bool by_request = asked_to_stop_ && exit_status(child) == 128 + SIGUSR1;
      rank->second.lost_wrapper = by_request && kill(-group, 0) == 0;
      if (rank->second.lost_wrapper) continue;
      if (child.si_code != CLD_EXITED && !by_request && !has_failed()) {
        std::cerr << "lockstep-run: rank " + std::to_string(rank->second.number) +
                         " was ended by signal " + std::to_string(child.si_status) + " (" +
                         strsignal(child.si_status) + ").\n";
      }
      running_.erase(rank);
      note_status(exit_status(child));
    }
  }

  // Ranks that stop on request take their time. Only a failure sets the others a deadline.
  void note_status(int status) {
    if (status == 0 || has_failed()) return;
    status_ = status;
    if (has_failed() && !deadline_) deadline_ = Clock::now() + kGrace;
  }

  sigset_t signals_{};
  /// By process group, whose id is that of the process that was started.
  std::map<pid_t, Rank> running_;
  int status_ = 0;
  bool asked_to_stop_ = false;
  std::optional<Clock::time_point> deadline_;
};

}  // namespace

int exit_status(const siginfo_t& child) {
  return child.si_code == CLD_EXITED ? child.si_status : 128 + child.si_status;
}

pid_t start_supervisor(const std::vector<Command>& ranks) {
  const pid_t launcher = getpid();
  if (const pid_t child = fork_or_throw(); child > 0) return child;
  int status = 1;
  try {
    Supervisor supervisor;
    if (getppid() == launcher) status = supervisor.run(ranks);
  } catch (const std::exception& error) {
    std::cerr << "lockstep-run: " + std::string(error.what()) + "\n";
  }
  _exit(status);
}

}  // namespace lockstep::launcher
