#pragma once

#include <lockstep/trainer/record.h>
#include <lockstep/trainer/reports/summary.h>

namespace lockstep::trainer {

/// The HTML of a chart for each value that training has logged, and of where a step's time went.
std::string training_charts(const std::vector<Record>& records, const Summary& summary);

}  // namespace lockstep::trainer
