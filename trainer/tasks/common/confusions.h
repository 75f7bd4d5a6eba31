#pragma once

#include <lockstep/trainer/metric.h>

namespace lockstep::trainer {

/// How often each pair of a true and a predicted class came up. Pairs that never did are absent.
using Confusions = std::map<std::pair<int64_t, int64_t>, int64_t>;

/// Attaches confusion.csv, and shows the matrix, or the commonest mistakes if that is too large.
/// `unit` names what was counted, such as "pixels".
void report_confusions(Report& report, const std::vector<std::string>& classes,
                       const Confusions& confusions, const std::string& unit);

}  // namespace lockstep::trainer
