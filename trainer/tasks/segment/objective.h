#pragma once

#include <lockstep/trainer/task.h>
#include <lockstep/trainer/tasks/common/class_weights.h>
#include <lockstep/trainer/tasks/segment/scene_data.h>

namespace lockstep::trainer::segment {

/// What the loss needs to know of some pixels. Those of a scene's parts add up.
struct LossSums {
  at::Tensor cross_entropy;
  /// For Dice, if it is on: [samples, 2, classes], with the overlap and the sum of both sizes.
  at::Tensor dice;
};

/// Cross-entropy plus `segment.dice_weight` times Dice, as one process would compute them.
class Objective {
 public:
  void declare(Keys& keys);
  void open(const Context& context, const SceneData& data, int64_t num_classes);

  /// Of logits [samples, classes, H, W] in fp32, and labels [samples, H, W].
  LossSums sums(const at::Tensor& logits, const at::Tensor& labels, bool training);

  /// Collective. `pixels` is on the host, with a row from `count_pixels` for each sample. `of_step`
  /// is the same for all of this rank's micro-batches.
  Loss loss(const LossSums& sums, const at::Tensor& pixels, const at::Tensor& of_step,
            bool training) const;

  /// Whether `of_step` matters. If not, it may be `pixels` again.
  bool needs_whole_step() const { return binary_ && dice_weight_ > 0; }

  double auxiliary_weight() const { return auxiliary_weight_; }

 private:
  double dice_weight_ = 0;
  double auxiliary_weight_ = 0.4;
  bool avg_non_ignore_ = true;
  ClassWeights class_weights_;

  const Context* context_ = nullptr;
  bool binary_ = false;
};

}  // namespace lockstep::trainer::segment
