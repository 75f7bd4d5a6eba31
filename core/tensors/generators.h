#pragma once

#include <lockstep/comm/process_group.h>

// A loader's threads may draw from the CPU's default generator at any time. These functions let a
// forward draw other numbers without disturbing them.
namespace lockstep::detail {

/// While the result lives, this thread may seed the default generators and draw from them.
/// Afterwards they go on as if it had not.
Scope borrow_generators(c10::Device device);

/// From now on, other threads that draw while the generators are borrowed get the numbers that they
/// would have got otherwise.
void protect_other_threads_draws();

/// A seed for this rank's draws in the next forward. It follows from the state of the CPU's
/// generator, so `torch::manual_seed`, `set_state` and a resume all repeat it.
uint64_t seed_of_next_forward(int rank);
/// Changes that seed, and none of the numbers that the generator is going to give.
void advance_seed_of_forward();

}  // namespace lockstep::detail
