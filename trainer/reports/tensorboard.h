#pragma once

#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {

/// The bytes of one record's scalars, tagged "split/name", or "eval/name".
std::string tensorboard_event(const Record& record);

/// Readers take an event file to be append-only, so a resume amends it and does not replace it.
struct Amendment {
  /// The length of the file's whole events. A kill may have torn the one after them.
  size_t intact = 0;
  /// What to append to those.
  std::string bytes;
};

/// Makes readers forget the points from `step` on, apart from those that are among `records`.
/// `file` is what the event file holds, which may be nothing.
Amendment rewind_tensorboard(std::string_view file, int64_t step,
                             const std::vector<Record>& records);

}  // namespace lockstep::trainer
