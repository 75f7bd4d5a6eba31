// UCX, which MPI loads, installs a handler for SIGHUP before `main` and before any constructor of
// ours. The only code of a library that runs earlier is the resolver of an indirect function.
#include "nohup.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace {

bool yes() { return true; }
bool no() { return false; }

}  // namespace

// Nothing is set up yet: no sanitizer, and no lazy binding. So it asks the kernel, through a
// pointer.
extern "C" __attribute__((no_sanitize("address", "thread"))) auto lockstep_resolve_nohup()
    -> bool (*)() {
  struct {
    sighandler_t handler;
    char rest[56];
  } action;
  auto* volatile const call = &syscall;
  const bool ignored =
      call(SYS_rt_sigaction, SIGHUP, nullptr, &action, _NSIG / 8) == 0 && action.handler == SIG_IGN;
  return ignored ? yes : no;
}

namespace lockstep::detail {

__attribute__((visibility("hidden"), ifunc("lockstep_resolve_nohup"))) bool was_ignoring_hangups();

bool started_under_nohup() { return was_ignoring_hangups(); }

}  // namespace lockstep::detail
