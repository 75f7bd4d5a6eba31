#pragma once

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/sampler.h>

// Operators that span the ranks. They are collective, and so is their backward.
namespace lockstep::detail {

/// The sum of a tensor over the ranks, for use inside backward.
at::Tensor differentiable_sum(const ProcessGroup& group, const at::Tensor& tensor,
                              const std::string& label);

/// The same for gradients, whose scale may differ between the ranks. See `to_common_scale`.
at::Tensor sum_of_gradients(const ProcessGroup& group, const at::Tensor& gradient,
                            const std::string& label, bool is_in_loss);

/// One BatchNorm layer that is synchronised.
struct SyncedLayer {
  ProcessGroup group;
  std::string label;
  std::shared_ptr<BackwardCoordinator> coordinator = BackwardCoordinator::of(group);

  /// On a GPU: how many values a channel had in the latest batch.
  struct Counts {
    std::vector<int64_t> by_rank;
    int64_t total = 0;
    /// Those that are not zero, and their ranks unless that is all ranks.
    at::Tensor of_those_ranks;
    at::Tensor ranks_with_values;
    at::Tensor total_on_device;
  } counts = {};
};

/// Synchronises the model's BatchNorm layers while the result lives, if its options ask for that.
Scope synchronize_while_attached(const Replica& replica);

/// The arguments of `batch_norm` besides its input. Any of the tensors may be undefined.
struct NormArguments {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
};

/// `batch_norm` in training, over all ranks' rows.
at::Tensor sync_batch_norm(const std::shared_ptr<SyncedLayer>& layer, const at::Tensor& x,
                           NormArguments norm);

}  // namespace lockstep::detail
