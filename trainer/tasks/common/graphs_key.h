#pragma once

#include <lockstep/trainer/model.h>

namespace lockstep::trainer {

/// `train.cuda_graphs`, for the tasks whose batches keep their shape.
class GraphsKey {
 public:
  void declare(Keys& keys) { keys.add("train.cuda_graphs", &is_on_); }
  /// Makes the model's `forward` replay graphs in training. It refuses the keys that rule that out.
  void apply(const Context& context, Model& model) const;

 private:
  bool is_on_ = false;
};

}  // namespace lockstep::trainer
