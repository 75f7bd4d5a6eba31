#pragma once

#include <exception>
#include <functional>
#include <string_view>

#include <lockstep/export.h>

namespace lockstep {

/// Prints an error to stderr, with its rank, and returns the exit status that goes with it: 2 for
/// std::invalid_argument (bad input), otherwise 1. An error that lockstep raised on every rank at
/// once is printed by only one of them. Call it from the `catch` in `main`; an uncaught exception
/// gets the same treatment.
LOCKSTEP_API int report(const std::exception& error);

/// Takes one message of whole lines, which ends in a newline. It must not throw.
using LogHandler = std::function<void(std::string_view)>;

/// Sends all that the library would print to stderr to `handler`, and returns the handler before
/// it. It is called from any thread, one at a time. An empty handler restores stderr.
LOCKSTEP_API LogHandler set_log_handler(LogHandler handler);

/// Takes the exit status that lockstep would have used. It must not throw.
using ExitHandler = std::function<void(int)>;

/// lockstep ends the process by force if it still has its group five seconds after the job failed,
/// if MPI hangs at start-up, or if it is about to exit after a failure. This calls `handler`
/// instead, from any thread, and returns the handler before it. If the handler returns, the process
/// goes on.
LOCKSTEP_API ExitHandler set_exit_handler(ExitHandler handler);

}  // namespace lockstep
