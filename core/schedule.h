#pragma once

#include <torch/optim/optimizer.h>

#include <lockstep/core/archive.h>
#include <lockstep/export.h>

namespace lockstep {

struct ScheduleOptions {
  /// The rate climbs in a line and reaches its peak at this step.
  int64_t warmup_steps = 0;
  /// If set, the rate then falls in a half cosine that ends after this step. Otherwise it stays.
  std::optional<int64_t> cosine_steps = {};
  /// Where the warm-up starts and the fall ends, as parts of the peak.
  double start_factor = 0;
  double final_factor = 0;
  /// In place of `cosine_steps`: the rate falls as (1 − progress)^power, so by default in a line.
  std::optional<int64_t> polynomial_steps = {};
  double power = 1;
  /// The cosine goes on after `cosine_steps`, as CosineAnnealingLR's does, so the rate climbs
  /// again.
  bool cosine_repeats = false;
};

/// Sets the rate of each of an optimizer's groups, as a part of the rate that it has now.
class LOCKSTEP_API Schedule {
 public:
  /// Sets the rates of step 1.
  Schedule(torch::optim::Optimizer& optimizer, const ScheduleOptions& options);

  /// After each optimizer step.
  void step();

  /// The part of the peak that a step, counted from 1, takes.
  double factor(int64_t step) const;

  void checkpoint(Archive& archive);

 private:
  void apply();

  torch::optim::Optimizer& optimizer_;
  ScheduleOptions options_;
  std::vector<double> peaks_;
  int64_t steps_done_ = 0;
};

}  // namespace lockstep
