#pragma once

#include <cmath>

#include <lockstep/core/archive.h>

namespace lockstep::trainer {

/// Knows the newest checkpoint that a run which diverges could go back to. A checkpoint counts as
/// healthy once the step after it has had a sane loss.
class HealthyCheckpoint {
 public:
  /// The newest checkpoint is now of this step.
  void saved(int64_t step) { untried_ = step; }

  /// Whether it has to be told the loss of the step that has just been taken.
  bool needs_loss() const { return untried_ || std::isnan(first_loss_); }

  void observe(double loss) {
    if (std::isnan(first_loss_) && std::isfinite(loss)) first_loss_ = loss;
    // A loss is unhealthy if it has exploded, or has given back half of a real improvement. A false
    // alarm only keeps one more checkpoint.
    const double gain = first_loss_ - healthy_loss_;
    const bool fell_back = gain > std::abs(first_loss_) / 2 && loss > healthy_loss_ + (gain / 2);
    diverging_ = fell_back || !(loss <= first_loss_ + (2 * std::abs(first_loss_)));
    if (untried_ && !diverging_) {
      step_ = *untried_;
      healthy_loss_ = loss;
    }
    untried_.reset();
  }

  bool diverging() const { return diverging_; }
  std::optional<int64_t> step() const { return step_ > 0 ? std::optional(step_) : std::nullopt; }

  void checkpoint(Archive& archive) {
    archive.field("first_loss", first_loss_);
    archive.field("loss", healthy_loss_);
    archive.field("step", step_);
  }

 private:
  double first_loss_ = NAN;
  double healthy_loss_ = NAN;
  int64_t step_ = 0;
  std::optional<int64_t> untried_;
  bool diverging_ = false;
};

}  // namespace lockstep::trainer
