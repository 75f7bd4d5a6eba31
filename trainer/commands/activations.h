#pragma once

#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// The memory that the loss and backward of `rows` samples take on this rank's device, beyond the
/// weights and their gradients. It is measured on a few samples. For a GPU, the model is given its
/// weights and left there.
int64_t measure_activations(const RunContext& run, int64_t rows);

}  // namespace lockstep::trainer
