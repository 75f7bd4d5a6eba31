#pragma once

#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {

/// The bytes that start an event file, and those of one record's scalars, tagged "split/name",
/// or "eval/name".
std::string tensorboard_header();
std::string tensorboard_event(const Record& record);

}  // namespace lockstep::trainer
