#pragma once

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/optimizer.h>

namespace lockstep::detail {

/// One parameter group, as it is at this step.
struct FlatGroup {
  at::TensorList parameters;
  double rate = 0;
  std::vector<std::string> moment_names = {};
  bool writes_mirrors = false;
  std::function<void(const FlatBatch&)> apply = {};
};

/// All of an optimizer but its formula: sharding, clipping, master weights, skipped steps and the
/// state. It knows only tensors, so the optimizer class of any frontend can hold one.
class FlatOptimizer {
 public:
  using Groups = std::vector<FlatGroup>;

  FlatOptimizer(std::shared_ptr<Reducer> reducer, const Groups& groups, StepOptions options);

  /// Collective.
  void step(const Groups& groups);
  /// `of_frontend` zeroes the gradients that `.grad` shows.
  void zero_grad(bool set_to_none, const std::function<void()>& of_frontend);
  /// This rank's shards of the reduced gradients, for a loss scaler to divide in place.
  std::vector<at::Tensor> gradients(const Groups& groups);

  /// Where the state of the parameters is saved to, or loaded from, by its names in PyTorch.
  struct Store {
    bool is_loading;
    std::function<bool(const at::Tensor& parameter, const std::string& name)> has;
    std::function<void(const at::Tensor& parameter, const std::string& name, const TensorShard&)>
        transfer;
  };
  void transfer_state(const Store& store, const Groups& groups);

  /// A loss scaler's own verdict on the next step.
  at::Tensor overflowed;
  at::Tensor gradient_norm;

 private:
  /// The state for this rank's shard of one parameter.
  struct State {
    at::Tensor step;
    std::vector<at::Tensor> moments;
    /// The weights in fp32, if they have 16 bits.
    at::Tensor master;
  };

  std::vector<Parameter*> list_parameters(const Groups& groups);
  State& state_for(const Parameter& parameter, const at::Tensor& weights, size_t moments);
  std::optional<at::Tensor> divisor(const std::vector<Parameter*>& parameters,
                                    const Reduction& reduction);
  void update(const std::vector<Parameter*>& parameters, const Groups& groups,
              const Reduction& reduction, const std::optional<at::Tensor>& divisor);

  std::shared_ptr<Reducer> reducer_;
  Replica& replica_ = reducer_->replica();
  StepOptions options_;
  /// By the index of the parameter: its group, as `list_parameters` has found it.
  std::vector<std::optional<size_t>> group_of_;
  std::map<const Parameter*, State> states_;
};

}  // namespace lockstep::detail
