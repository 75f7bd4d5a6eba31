#pragma once

#include <exception>

namespace lockstep {

/// Prints an error to stderr, with its rank, and returns the exit status that goes with it: 2 for
/// std::invalid_argument (bad input), otherwise 1. An error that lockstep raised on every rank at
/// once is printed by only one of them. Call it from the `catch` in `main`; an uncaught exception
/// gets the same treatment.
int report(const std::exception& error);

}  // namespace lockstep
