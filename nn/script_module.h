#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <lockstep/export.h>

namespace lockstep::nn {

/// A TorchScript module as a `torch::nn::Module`. The two share their tensors, the tensors' dotted
/// names, and the training mode. Use it to make a scripted model part of a C++ one, or to pass it
/// to a function that takes a `torch::nn::Module`.
class LOCKSTEP_API ScriptModuleImpl : public torch::nn::Module {
 public:
  explicit ScriptModuleImpl(const torch::jit::Module& script);

  /// For a `forward` that takes one tensor and returns one. Call any other through `script()`.
  at::Tensor forward(const at::Tensor& input);

  torch::jit::Module& script() { return script_; }
  const torch::jit::Module& script() const { return script_; }

  void train(bool on = true) override;
  bool is_training() const noexcept override;

  /// For lockstep's own use. If the script has assigned a new tensor to one of this module's own
  /// buffers, this moves the values into the buffer. Do not call it between forward and backward.
  void refresh_buffers() const;

 private:
  torch::jit::Module script_;
  /// Each buffer's slot in the script, and its tensor in this module.
  std::vector<std::pair<size_t, at::Tensor>> buffer_slots_;
};
TORCH_MODULE(ScriptModule);

namespace detail {

/// Has the module's methods call their operators one by one, as written. By default TorchScript
/// rewrites them after a few calls, which changes the rounding and hides `batch_norm`.
LOCKSTEP_API void run_unoptimized(const torch::jit::Module& script);

/// Removes Python's check that BatchNorm gets more than one value a channel, which one rank's share
/// may fail. It takes effect with the next `run_unoptimized`.
LOCKSTEP_API void allow_batches_of_one_value(const torch::jit::Module& script);

/// Names a layer whose training or eval behaviour was fixed by `torch.jit.trace`, if there is one.
struct TracedLayer {
  std::string description;
  bool is_training = false;
  /// The module whose `train` and `eval` have no effect.
  torch::jit::Module module;
};
LOCKSTEP_API std::optional<TracedLayer> find_traced_layer(const torch::jit::Module& script);

}  // namespace detail
}  // namespace lockstep::nn
