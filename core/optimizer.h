#pragma once

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <lockstep/core/archive.h>
#include <lockstep/core/distributed_data_parallel.h>

namespace lockstep {

namespace detail {
struct ParameterState;
struct Reduction;
}  // namespace detail

struct StepOptions {
  /// Scales the gradients down to this global norm, as clip_grad_norm_ does.
  std::optional<double> clip_norm;
  /// LibTorch's clip_grad_norm_ cannot see sharded gradients, so an optimizer of a sharded model
  /// says that once unless it has `clip_norm`. Set this if you do not mean to clip.
  bool quiet = false;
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
class Optimizer : public torch::optim::Optimizer {
 public:
  ~Optimizer() override;

  /// Collective.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Also zeroes sharded gradients, which LibTorch's zero_grad cannot see once they are reduced.
  void zero_grad(bool set_to_none = true);  // NOLINT(*-shadowing-base-method): that is not virtual

  /// The global norm before clipping, at the last step. Undefined without `clip_norm`.
  const at::Tensor& gradient_norm() const { return gradient_norm_; }

  void checkpoint(Archive& archive);
  /// These throw: the state may be spread over the ranks, so it goes through `Checkpoints`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  /// Flat tensors of one dtype and one parameter group.
  struct Batch {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> gradients;
    std::array<std::vector<at::Tensor>, 3> moments;
    std::vector<at::Tensor> steps;
    std::optional<at::Tensor> divisor;
    at::Tensor found_inf;
    /// If `writes_mirrors`: for each of the weights, the other ranks' copies of it.
    std::vector<std::vector<at::Tensor>> mirrors = {};
  };

  Optimizer(DistributedDataParallel& ddp, const ParameterGroups& parameters,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults, StepOptions options);

  virtual std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const = 0;
  virtual void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const = 0;
  /// Whether `apply` can share fp32 weights on the CPU as it steps them.
  virtual bool writes_mirrors(const torch::optim::OptimizerOptions& /*options*/) const {
    return false;
  }

 private:
  friend class LossScaler;
  struct State;
  struct Members;

  Members members();
  State& state_of(detail::ParameterState& parameter, const at::Tensor& weights);
  std::vector<at::Tensor> gradients_to_unscale();
  std::optional<at::Tensor> divisor(const Members& members, const detail::Reduction& reduction);
  void update(const std::vector<detail::ParameterState*>& parameters, const Members& members,
              const detail::Reduction& reduction, const std::optional<at::Tensor>& divisor);

  std::shared_ptr<detail::Replica> replica_;
  StepOptions options_;
  std::map<const void*, std::unique_ptr<State>> states_;
  /// A loss scaler's own verdict on the next step.
  at::Tensor overflowed_;
  at::Tensor gradient_norm_;
};

/// Takes LibTorch's options, and so its default weight decay of 0.01.
class AdamW final : public Optimizer {
 public:
  AdamW(DistributedDataParallel& ddp, const ParameterGroups& parameters,
        const torch::optim::AdamWOptions& defaults = {}, StepOptions options = {});

 private:
  std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const override;
  void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const override;
  bool writes_mirrors(const torch::optim::OptimizerOptions& options) const override;
};

/// Without dampening.
class SGD final : public Optimizer {
 public:
  SGD(DistributedDataParallel& ddp, const ParameterGroups& parameters,
      const torch::optim::SGDOptions& defaults, StepOptions options = {});

 private:
  std::vector<std::string> moment_names(const torch::optim::OptimizerOptions&) const override;
  void apply(const torch::optim::OptimizerOptions& options, const Batch& batch) const override;
};

}  // namespace lockstep
