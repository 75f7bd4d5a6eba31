#pragma once

#include <functional>

#include <lockstep/comm/process_group.h>

// Hooks on the tensors that autograd saves for backward, like Python's `saved_tensors_hooks`.
namespace lockstep::detail {

/// Gives a saved tensor back.
using Unpack = std::function<at::Tensor()>;
using SaveTensor = std::function<Unpack(const at::Tensor&)>;
/// Runs a piece of forward again, from inside backward.
using Replay = std::function<void(const std::function<void()>&)>;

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

/// This thread's innermost hooks. Without any, they keep each tensor as autograd would.
SavedTensorHooks current_saved_tensor_hooks();

/// Makes these this thread's hooks, while the result lives.
Scope use_saved_tensor_hooks(SavedTensorHooks hooks);

/// Autograd does not check for in-place edits of the tensors that go through hooks, so they do.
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

}  // namespace lockstep::detail
