#pragma once

#include <lockstep/core/autograd/hooks.h>

namespace lockstep::detail {

/// Puts lockstep's engine in front of autograd's default one, unless it is there already. It passes
/// all work on to the engine that it found, which may be Python's. It only adds the hooks on saved
/// tensors, and lets an `AutogradListener` run each outermost backward.
void install_engine();

/// Gives a saved tensor back.
using Unpack = std::function<at::Tensor()>;
using SaveTensor = std::function<Unpack(const at::Tensor&)>;
/// Runs a piece of forward again, from inside backward.
using Replay = std::function<void(const std::function<void()>&)>;

/// Hooks on the tensors that autograd saves for backward, like Python's `saved_tensors_hooks`.
/// Activation checkpointing and full sharding each wrap the hooks that they find in place, so the
/// two can nest in either order.
struct SavedTensorHooks {
  /// Gets each tensor that a node saves.
  SaveTensor pack;
  /// Saves a tensor in as little memory as it can without recomputing it.
  SaveTensor hold;
  /// Announces that the code which is running will be run again. The result does so in the same
  /// surroundings, such as with the weights of a sharded block gathered.
  std::function<Replay()> prepare_replay;
};

/// This thread's innermost hooks. Without any, they save each tensor as autograd would, which may
/// be through Python's hooks.
SavedTensorHooks current_saved_tensor_hooks();

/// Makes these this thread's hooks, while the result lives.
Scope use_saved_tensor_hooks(SavedTensorHooks hooks);

/// The version at which a tensor was saved. Autograd does not check the tensors that go through
/// hooks for in-place edits, so the hooks do it with this.
class SavedVersion {
 public:
  explicit SavedVersion(const at::Tensor& tensor);

  bool is_current() const;
  /// Throws LibTorch's usual error unless it is.
  void check() const;

 private:
  c10::VariableVersion counter_;
  uint32_t version_ = 0;
};

/// `autograd::grad` past any `AutogradListener`. A leaf that is frozen or unused gets an
/// undefined gradient. The result is empty if `output` also depends on a leaf that is not listed.
std::optional<std::vector<at::Tensor>> gradients_of_all_leaves(
    const at::Tensor& output, const at::Tensor& of_output, const std::vector<at::Tensor>& leaves);

}  // namespace lockstep::detail
