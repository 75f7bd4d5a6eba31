#pragma once

#include <torch/nn/module.h>

#include <lockstep/core/backward/coordinator.h>

namespace lockstep::detail {

/// One BatchNorm layer that is synchronised.
struct SyncedLayer : torch::CustomClassHolder {
  SyncedLayer(ProcessGroup group, std::string label)
      : group(std::move(group)), label(std::move(label)) {}

  ProcessGroup group;
  std::string label;
  std::shared_ptr<BackwardCoordinator> coordinator = BackwardCoordinator::of(group);

  /// On a GPU: the values of a channel in the latest batch.
  struct Counts {
    std::vector<int64_t> by_rank;
    int64_t total = 0;
    /// Those that are not zero, and their ranks unless that is all ranks.
    at::Tensor of_those_ranks;
    at::Tensor ranks_with_values;
    at::Tensor total_on_device;
  } counts;
};

/// The arguments of `batch_norm` besides its input. Any of the tensors may be undefined.
struct NormArguments {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
  /// If it is defined, it is incremented.
  at::Tensor num_batches_tracked = {};
};

/// Collective, and so is its backward. `batch_norm` in training, over all ranks' rows.
at::Tensor sync_batch_norm(const c10::intrusive_ptr<SyncedLayer>& layer, const at::Tensor& x,
                           const NormArguments& arguments);

/// Whether it is LibTorch's, lockstep's or a script's BatchNorm.
bool is_batch_norm(const torch::nn::Module& module);
bool is_synchronized(const torch::nn::Module& batch_norm);

}  // namespace lockstep::detail
