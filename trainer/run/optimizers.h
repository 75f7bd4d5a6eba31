#pragma once

#include <lockstep/trainer/run/run.h>

namespace lockstep::trainer {

std::unique_ptr<Optimizer> make_optimizer(const Run& run, DistributedDataParallel& ddp);
Schedule make_schedule(const Run& run, Optimizer& optimizer);

}  // namespace lockstep::trainer
