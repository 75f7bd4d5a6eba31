#pragma once

#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {

/// Rank 0's account of a run, on stdout: one line that is redrawn on a terminal, and otherwise one
/// line for each record.
class Progress {
 public:
  /// `unit` is what a count counts, such as "images".
  Progress(int64_t steps, int64_t steps_per_epoch, std::string unit);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(const Record& record);
  void say(const std::string& line);

 private:
  int64_t steps_;
  int64_t steps_per_epoch_;
  std::string unit_;
  bool terminal_;
  bool line_open_ = false;
};

/// "val  step 400  loss 0.4312  accuracy 0.8430  (1000 images)"
std::string describe_validation(const Record& record, const std::string& unit);

}  // namespace lockstep::trainer
