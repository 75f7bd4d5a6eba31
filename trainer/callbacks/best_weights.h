#pragma once

#include <lockstep/trainer/callbacks/ema.h>

namespace lockstep::trainer {

/// Follows one score of the validations. It saves the best weights, and with `train.patience` ends
/// a run that has stopped improving.
class BestWeights final : public Callback {
 public:
  explicit BestWeights(std::shared_ptr<AveragedWeights> average) : average_(std::move(average)) {}

  void declare(Keys& keys) override;
  void on_train_start(Loop& loop) override;
  void on_validation_end(Loop& loop, Record& record) override;
  void checkpoint(Loop& loop, Archive& archive) override;

 private:
  Monitor monitor(Loop& loop) const;
  static void move_older_best_aside(Loop& loop);
  void stop_if_out_of_patience(Loop& loop) const;

  std::shared_ptr<AveragedWeights> average_;
  std::optional<std::string> score_;
  std::string mode_ = "auto";
  std::optional<int64_t> patience_;
  double min_delta_ = 0;

  /// The score and the data that these are of. Where lower is better, their sign is turned.
  std::string measure_;
  double best_ = -INFINITY;
  double last_improved_to_ = -INFINITY;
  int64_t validations_since_ = 0;
  /// best/ was chosen by another measure. It stays until there are weights to take its place.
  bool has_older_best_ = false;
};

}  // namespace lockstep::trainer
