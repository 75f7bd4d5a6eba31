#pragma once

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <lockstep/core/archive.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/export.h>

namespace lockstep {

namespace detail {

class FlatOptimizer;
struct FlatGroup;

/// What an optimizer's formula works on: flat tensors of one dtype and one parameter group.
struct FlatBatch {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 3> moments;
  std::vector<at::Tensor> steps;
  std::optional<at::Tensor> divisor;
  at::Tensor found_inf;
  /// If `writes_mirrors`: for each of the weights, the other ranks' copies of it.
  std::vector<std::vector<at::Tensor>> mirrors = {};
};

}  // namespace detail

struct StepOptions {
  /// Scales the gradients down to this global norm, as clip_grad_norm_ does.
  std::optional<double> clip_norm;
};

/// Parameters, or groups of them with options of their own.
struct ParameterGroups {
  // NOLINTBEGIN(google-explicit-constructor)
  ParameterGroups(std::vector<at::Tensor> parameters) {
    groups.emplace_back(std::move(parameters));
  }
  ParameterGroups(std::vector<torch::optim::OptimizerParamGroup> all) : groups(std::move(all)) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<torch::optim::OptimizerParamGroup> groups;
};

/// What AdamW and SGD share. They follow PyTorch's formulas, fused over the buckets, on as much of
/// each parameter as the model's sharding leaves to this rank. A parameter that no rank used is
/// left alone. 16-bit parameters get fp32 masters. If any rank's gradient was not finite, all ranks
/// skip the step. None of this makes the host wait for a GPU.
class LOCKSTEP_API Optimizer : public torch::optim::Optimizer {
 public:
  /// Collective.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Unlike LibTorch's, this can also zero gradients that `.grad` does not show.
  void zero_grad(bool set_to_none = true);  // NOLINT(*-shadowing-base-method): that is not virtual

  /// The global norm before clipping, at the last step. Undefined without `clip_norm`.
  const at::Tensor& gradient_norm() const;

  void checkpoint(Archive& archive);
  /// These throw: the state may be spread over the ranks, so it goes through `Checkpoints`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// For lockstep's own use: each tensor of the state, whole, by its parameter and its name in
  /// PyTorch. Gathering is collective.
  using StateSink = std::function<void(const at::Tensor&, const std::string&, const at::Tensor&)>;
  using StateSource = std::function<at::Tensor(const at::Tensor&, const std::string&)>;
  void gather_state(const ProcessGroup& group, const StateSink& put);
  void scatter_state(const StateSource& get);

 protected:
  using Batch = detail::FlatBatch;

  Optimizer(DistributedDataParallel& ddp, const ParameterGroups& parameters,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults, StepOptions options);

  virtual std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const = 0;
  virtual void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const = 0;
  /// Whether `apply` also writes the new fp32 weights to `Batch::mirrors`, on the CPU.
  virtual bool writes_mirrors(const torch::optim::OptimizerOptions& /*options*/) const {
    return false;
  }

 private:
  friend class LossScaler;

  std::vector<detail::FlatGroup> flat_groups();

  std::shared_ptr<detail::FlatOptimizer> flat_;
};

/// Takes LibTorch's options, and so its default weight decay of 0.01.
class LOCKSTEP_API AdamW final : public Optimizer {
 public:
  AdamW(DistributedDataParallel& ddp, const ParameterGroups& parameters,
        const torch::optim::AdamWOptions& defaults = {}, StepOptions options = {});

 private:
  std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const override;
  void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const override;
  bool writes_mirrors(const torch::optim::OptimizerOptions& options) const override;
};

/// Without dampening.
class LOCKSTEP_API SGD final : public Optimizer {
 public:
  SGD(DistributedDataParallel& ddp, const ParameterGroups& parameters,
      const torch::optim::SGDOptions& defaults, StepOptions options = {});

 private:
  std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const override;
  void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const override;
};

}  // namespace lockstep
