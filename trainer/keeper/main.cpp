// Runs a program for as long as the socket on descriptor 3 has a peer. When either is gone, it
// kills all that the program has started. The peer is the trainer, which can do nothing after
// SIGKILL. usage: keeper PROGRAM [ARGUMENT …]
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "../tasks/language/keeper_protocol.h"

namespace {

using lockstep::trainer::kCannotStart;
using lockstep::trainer::kKeptSocket;

[[noreturn]] void become(char** command) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A program that signals its own group must not hit the keeper.
  setpgid(0, 0);
  // A scheduler signals every process. The program unblocks these once it has its handlers.
  sigset_t stops;
  sigemptyset(&stops);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) sigaddset(&stops, signal);
  sigprocmask(SIG_SETMASK, &stops, nullptr);
  execvp(command[0], command);
  _exit(kCannotStart);
}

// The children of one that is killed become this process's, and are found in the next round.
void kill_descendants() {
  do {
    FILE* const children = std::fopen("/proc/thread-self/children", "r");
    if (children == nullptr) return;
    char* word = nullptr;
    for (size_t size = 0; getdelim(&word, &size, ' ', children) > 0;)
      kill(static_cast<pid_t>(std::strtol(word, nullptr, 10)), SIGKILL);
    std::free(word);
    std::fclose(children);
  } while (wait(nullptr) > 0);
}

}  // namespace

int main(int /*argc*/, char** argv) {
  // Orphans come here, also those that have left the program's group or session.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::signal(SIGCHLD, [](int) {});
  const pid_t program = fork();
  if (program == 0) become(argv + 1);
  if (program < 0) return kCannotStart;

  // The trainer has started this process with all signals blocked.
  sigset_t all_but_children;
  sigfillset(&all_but_children);
  sigdelset(&all_but_children, SIGCHLD);
  int status = 0;
  bool has_ended = false;
  pollfd peer{kKeptSocket, POLLRDHUP};
  while (!has_ended && ppoll(&peer, 1, nullptr, &all_but_children) < 0) {
    for (pid_t child = 0; !has_ended && (child = waitpid(-1, &status, WNOHANG)) > 0;)
      has_ended = child == program;
  }
  kill(-program, SIGKILL);
  kill_descendants();
  return has_ended && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
