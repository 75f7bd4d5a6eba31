#pragma once

#include <lockstep/core/ema.h>
#include <lockstep/trainer/callback.h>

namespace lockstep::trainer {

/// With `train.ema_decay`: keeps a moving average of the weights, validates it, and saves it.
class AveragedWeights final : public Callback {
 public:
  void declare(Keys& keys) override { keys.add("train.ema_decay", &decay_).at_least(0).below(1); }

  void on_train_start(Loop& loop) override {
    if (decay_ && !ema_) ema_.emplace(loop.ddp(), *decay_);
  }

  /// The loop calls it as a part of the optimizer's step, since neither can be undone.
  void update() {
    if (ema_) ema_->update();
  }

  void on_validation_end(Loop& loop, Record& record) override {
    if (!ema_) return;
    const Scope averaged = ema_->swap_in();
    for (const auto& [name, value] : loop.validate().values)
      record.values.emplace_back("ema_" + name, value);
  }

  void on_train_end(Loop& loop) override {
    if (!ema_) return;
    const Scope averaged = ema_->swap_in();
    loop.save_weights("ema");
  }

  /// While the result lives, the model has the averaged weights.
  Scope swap_in() { return ema_ ? ema_->swap_in() : nullptr; }

  // A resumed run may turn it on. It then starts from the checkpoint's weights.
  void checkpoint(Loop& loop, Archive& archive) override {
    on_train_start(loop);
    if (ema_ && (!archive.loading() || archive.has("ema"))) archive.field("ema", *ema_);
  }

 private:
  std::optional<double> decay_;
  std::optional<Ema> ema_;
};

}  // namespace lockstep::trainer
