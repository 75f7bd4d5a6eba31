#pragma once

#include <lockstep/trainer/run/run_context.h>
#include <lockstep/trainer/run/signals.h>

// All are collective, and return the exit status.
namespace lockstep::trainer {

int train(RunContext& run, Signals& signals);
int evaluate(RunContext& run);
int predict(RunContext& run);
int merge(RunContext& run);
int check(RunContext& run);
int doctor(const ProcessGroup& group);

}  // namespace lockstep::trainer
