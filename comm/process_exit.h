#pragma once

#include <exception>
#include <functional>
#include <string>

// However a rank's process ends, its groups are closed first, so that the other ranks hear why.
// A forked child starts with none of this.
namespace lockstep::detail {

class Communicator;

/// From now on, an exception that nobody catches goes through `report`. Returns false if that had
/// been arranged before.
bool report_uncaught_exceptions();
/// Puts the earlier terminate handler back, unless the program has set another since.
void stop_reporting_uncaught_exceptions();

/// Whether this process was forked from one of several ranks, or from one that started MPI. It has
/// that rank's variables and its copy of MPI, so it cannot join a job.
bool is_child_of_rank();

void close_at_exit(Communicator& communicator);
void forget_at_exit(Communicator& communicator);

/// Call it once CUDA has started. Exit handlers run latest first, and NCCL has to be shut down
/// before CUDA's own handler has run.
void close_groups_before_cuda_ends();

/// From now on the process cannot exit with status 0, and skips what `at_orderly_exit` was given.
void note_failure(bool bad_input);

/// The same for an error that no exception can tell of, and so for a lone rank too.
void note_unthrown_failure();

/// For MPI_Finalize, which waits for all ranks and so would hang after a failure.
void at_orderly_exit(std::function<void()> action);

/// Prints unless this process is a rank other than 0, for what every rank finds alike.
void print_on_rank_zero(std::string_view text);

bool is_bad_input(const std::exception& error);

/// what(), without the stack trace that LibTorch adds.
std::string message_of(const std::exception& error);

}  // namespace lockstep::detail
