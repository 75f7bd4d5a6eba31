#pragma once

#include "core/programs/model.h"

namespace lockstep::test::programs {

/// Named copies of all weights and buffers.
using Outcome = std::map<std::string, Tensor>;

/// Runs the program with lockstep, on this rank's micro-batches. Collective.
Outcome run_on_ranks(const Program& program);

/// Runs it with plain LibTorch, on all ranks' micro-batches one after the other.
Outcome run_in_one_process(const Program& program);

}  // namespace lockstep::test::programs
