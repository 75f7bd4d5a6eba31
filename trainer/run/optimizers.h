#pragma once

#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

std::unique_ptr<Optimizer> make_optimizer(const RunContext& run, DistributedDataParallel& ddp);
Schedule make_schedule(const RunContext& run, Optimizer& optimizer);

}  // namespace lockstep::trainer
