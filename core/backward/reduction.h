#pragma once

#include <vector>

#include <lockstep/core/params/parameter_state.h>

namespace lockstep::detail {

/// The result of reducing a model's gradients, which is all that an optimizer step needs of
/// backward.
struct Reduction {
  /// By the index of the parameter: this rank's flattened shard of its gradient. It is undefined if
  /// no rank used the parameter, or if the optimizer did not ask for it.
  std::vector<at::Tensor> gradients;
  /// What the gradients still have to be divided by.
  double divisor = 1;
  /// How to combine the ranks' sums of squares of their shards into that of the whole gradient.
  Reduce combine_squares = Reduce::sum;
  /// A float on the device, the same on all ranks: 1 if the step has to be skipped, and otherwise
  /// 0.
  at::Tensor found_inf;
};

}  // namespace lockstep::detail
