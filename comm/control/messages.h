#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail {

/// Marks an exception that every rank throws, so that `report` prints it once.
struct SharedError {
  bool print_here = false;
};

template <class Exception>
struct Shared final : Exception, SharedError {
  Shared(const std::string& message, bool print) : Exception(message), SharedError{print} {}
};

/// "[rank 2] text", unless the text has such a prefix already.
std::string from_rank(int rank, std::string_view text);

/// Gives whole lines to the host's log handler. Without one, it prints them to stderr in one write,
/// so that the lines of different ranks never mix.
void print_lines(std::string_view text);

/// What the frontend's `Locator` says, if it has one.
std::string users_line();

/// Ends the process at once. If the host has an exit handler, it calls that instead, and may
/// return.
void force_exit(int status);

/// Only for a forked child, which may have inherited the lock of a thread that was printing.
void reset_message_lock();

}  // namespace lockstep::detail
