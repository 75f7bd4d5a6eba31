#include "best_weights.h"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/run/output_folder.h>

namespace lockstep::trainer {
namespace {

std::string measure_of(const Monitor& monitor, const data::Dataset& val) {
  return fmt::format("{} {} {:x}", monitor.score, monitor.higher_is_better, val.fingerprint());
}

}  // namespace

void BestWeights::declare(Keys& keys) {
  keys.add("train.monitor", &score_);
  keys.add("train.monitor_mode", &mode_).one_of({"auto", "min", "max"});
  keys.add("train.patience", &patience_).at_least(1);
  keys.add("train.min_delta", &min_delta_).at_least(0);
}

Monitor BestWeights::monitor(Loop& loop) const {
  Monitor monitor = loop.task().monitor;
  if (score_ && !score_->ends_with(monitor.score))
    monitor.higher_is_better = !score_->ends_with("loss");
  if (score_) monitor.score = *score_;
  if (mode_ != "auto") monitor.higher_is_better = mode_ == "max";
  return monitor;
}

void BestWeights::on_train_start(Loop& loop) {
  const Context& context = loop.context();
  if (!loop.task().val) {
    if (patience_)
      context.config().refuse("train.patience", "it needs validation data. Set data.val.");
    return;
  }
  const std::string measure = measure_of(monitor(loop), *loop.task().val);
  if (const std::string before = std::exchange(measure_, measure);
      !before.empty() && before != measure) {
    best_ = last_improved_to_ = -INFINITY;
    validations_since_ = 0;
    context.group().on_rank_zero([&] {
      const auto& output = context.config().get<std::filesystem::path>("output");
      if (!io::is_there(output / "best")) return;
      loop.say(fmt::format(
          "The scores so far are of other data or another measure, so best/ is now in {}.",
          move_aside(output, {"best"}).string()));
    });
  }
  stop_if_out_of_patience(loop);
}

void BestWeights::on_validation_end(Loop& loop, Record& record) {
  const auto [name, higher_is_better] = monitor(loop);
  const std::optional<double> value = record.find(name);
  loop.context().group().together([&] {
    if (value) return;
    loop.context().config().refuse(
        "train.monitor", fmt::format("there is no score \"{}\". The scores are: {}.", name,
                                     fmt::join(std::views::keys(record.values), ", ")));
  });
  const double score = higher_is_better ? *value : -*value;
  if (score > best_) {
    best_ = score;
    const Scope averaged = name.starts_with("ema_") ? average_->swap_in() : nullptr;
    loop.save_weights("best");
  }
  ++validations_since_;
  if (score > last_improved_to_ + min_delta_) {
    last_improved_to_ = score;
    validations_since_ = 0;
  }
  stop_if_out_of_patience(loop);
}

void BestWeights::stop_if_out_of_patience(Loop& loop) const {
  if (!patience_ || validations_since_ < *patience_) return;
  loop.say(fmt::format("Stopping early at step {}: {} has not improved in {} validations.",
                       loop.step(), monitor(loop).score, validations_since_));
  loop.finish_early();
}

void BestWeights::checkpoint(Loop& loop, Archive& archive) {
  archive.field("best", best_);
  // A checkpoint of lockstep 0.1 has only that, of the task's own score.
  if (archive.loading() && !archive.has("best_measure")) {
    last_improved_to_ = best_;
    if (loop.task().val) measure_ = measure_of(loop.task().monitor, *loop.task().val);
    return;
  }
  archive.field("best_measure", measure_);
  archive.field("last_improved_to", last_improved_to_);
  archive.field("validations_since", validations_since_);
}

}  // namespace lockstep::trainer
