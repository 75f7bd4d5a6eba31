#include "best_weights.h"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/parameters.h>

namespace lockstep::trainer {
namespace {

std::string measure_of(const Monitor& monitor, const data::Dataset& val) {
  return fmt::format("{} {} {:x}", monitor.score, monitor.higher_is_better, val.fingerprint());
}

// Whether the same weights could get another score once that key has changed. That is so for any
// key which is not known to be harmless, such as those of a user's own task.
bool bears_on(const std::string& score, const std::string& key) {
  const std::vector<std::string> of_training{"checkpoint",
                                             "distributed",
                                             "generate",
                                             "model",
                                             "optimizer",
                                             "predict",
                                             "schedule",
                                             "data.augment",
                                             "data.color_jitter",
                                             "data.*_flip",
                                             "data.largest_class_share",
                                             "data.rotation",
                                             "data.scale",
                                             "data.skip_unreadable",
                                             "data.train",
                                             "data.workers",
                                             "grpo.log_completions",
                                             "grpo.reward_timeout_s",
                                             "train.activation_checkpointing",
                                             "train.class_weights",
                                             "train.clip_norm",
                                             "train.cud*",
                                             "train.cutmix",
                                             "train.deterministic",
                                             "train.ema_decay",
                                             "train.epochs",
                                             "train.label_smoothing",
                                             "train.log_every",
                                             "train.micro_batch_size",
                                             "train.min_delta",
                                             "train.mixup",
                                             "train.monitor*",
                                             "train.patience",
                                             "train.precision",
                                             "train.sharding",
                                             "train.*_steps",
                                             "train.tf32"};
  const std::vector<std::string> of_loss{"grpo.beta",
                                         "grpo.loss_type",
                                         "grpo.mask_truncated_completions",
                                         "grpo.scale_rewards",
                                         "grpo.use_bias_correction_kl",
                                         "segment.avg_non_ignore",
                                         "segment.*_weight"};
  // These bring a script, a tokenizer or a reference with them.
  if (key == "model.weights" || key == "model.adapter") return true;
  if (matches_any(of_loss, key)) return score.ends_with("loss");
  return !matches_any(of_training, key);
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
  const Monitor followed = monitor(loop);
  if (!loop.task().val && patience_)
    context.config().refuse("train.patience", "it needs validation data. Set data.val.");
  const std::string before = measure_;
  if (loop.task().val) measure_ = measure_of(followed, *loop.task().val);
  const auto matters = [&](const std::string& key) { return bears_on(followed.score, key); };
  if (!before.empty() &&
      (before != measure_ || std::ranges::any_of(context.changed_keys(), matters))) {
    best_ = last_improved_to_ = -INFINITY;
    validations_since_ = 0;
    has_older_best_ = true;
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
    if (std::exchange(has_older_best_, false)) move_older_best_aside(loop);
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

void BestWeights::move_older_best_aside(Loop& loop) {
  const Context& context = loop.context();
  context.group().on_rank_zero([&] {
    const auto& output = context.config().get<std::filesystem::path>("output");
    if (!io::is_there(output / "best")) return;
    loop.say(fmt::format(
        "The scores so far are of other data or another measure, so best/ is now in {}.",
        move_aside(output, {"best"}).string()));
  });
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
  if (!archive.loading() || archive.has("has_older_best"))
    archive.field("has_older_best", has_older_best_);
}

}  // namespace lockstep::trainer
