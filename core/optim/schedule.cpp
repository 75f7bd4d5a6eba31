#include <numbers>

#include <lockstep/core/schedule.h>

namespace lockstep {

Schedule::Schedule(torch::optim::Optimizer& optimizer, const ScheduleOptions& options)
    : optimizer_(optimizer), options_(options) {
  if (options.warmup_steps < 0 || options.cosine_steps.value_or(1) < 1 ||
      options.polynomial_steps.value_or(1) < 1 ||
      !(options.start_factor >= 0 && options.final_factor >= 0 && options.power >= 0)) {
    throw std::invalid_argument("a schedule's steps and factors cannot be negative.");
  }
  if (options.cosine_steps && options.polynomial_steps)
    throw std::invalid_argument("set a schedule's cosine_steps or polynomial_steps, and not both.");
  apply();
}

void Schedule::step() {
  ++steps_done_;
  apply();
}

double Schedule::factor(int64_t step) const {
  const auto warmup = static_cast<double>(options_.warmup_steps);
  const auto at = static_cast<double>(step);
  if (step <= options_.warmup_steps) return std::lerp(options_.start_factor, 1.0, at / warmup);
  const auto last = options_.cosine_steps ? options_.cosine_steps : options_.polynomial_steps;
  if (!last) return 1;
  const double length = std::max(static_cast<double>(*last) - warmup, 1.0);
  double progress = (at - 1 - warmup) / length;
  if (!options_.cosine_steps || !options_.cosine_repeats) progress = std::min(progress, 1.0);
  const double left = options_.cosine_steps ? (1 + std::cos(std::numbers::pi * progress)) / 2
                                            : std::pow(1 - progress, options_.power);
  return std::lerp(options_.final_factor, 1.0, left);
}

void Schedule::apply() {
  auto& groups = optimizer_.param_groups();
  for (size_t index = 0; index < groups.size(); ++index) {
    if (index == peaks_.size()) peaks_.push_back(groups[index].options().get_lr());
    groups[index].options().set_lr(peaks_[index] * factor(steps_done_ + 1));
  }
}

void Schedule::checkpoint(Archive& archive) {
  archive.field("steps_done", steps_done_);
  // A group that was added later comes back with its rate at that step, so its peak is stored.
  std::vector<double> peaks = peaks_;
  archive.optional_field("peaks", peaks);
  for (size_t index = peaks_.size(); index < peaks.size(); ++index) peaks_.push_back(peaks[index]);
  if (archive.loading()) apply();
}

}  // namespace lockstep
