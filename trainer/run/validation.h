#pragma once

#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// Thrown on every rank at once, when a signal ends training or a validation.
struct Stopped : std::runtime_error {
  Stopped() : std::runtime_error("a signal has stopped the run.") {}
};

/// Collective. Shows `visit` this rank's share of the validation data, in which each sample comes
/// once. The model is in eval mode meanwhile. With `stop`, it may throw Stopped.
void for_each_val_batch(const RunContext& run, const std::function<void(const data::Batch&)>& visit,
                        const StopSignals* stop = nullptr);

/// Collective. The scores of one such pass.
Record validate(const RunContext& run, int64_t step, const StopSignals* stop = nullptr);

}  // namespace lockstep::trainer
