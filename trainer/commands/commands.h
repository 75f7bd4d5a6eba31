#pragma once

#include <lockstep/trainer/run/run.h>
#include <lockstep/trainer/run/signals.h>

// All are collective, and return the exit status.
namespace lockstep::trainer {

int train(Run& run, Signals& signals);
int evaluate(Run& run);
int predict(Run& run);
int merge(Run& run);
int check(Run& run);
int doctor(const ProcessGroup& group);

}  // namespace lockstep::trainer
