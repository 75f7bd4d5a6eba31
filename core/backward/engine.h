#pragma once

#include <lockstep/core/backward/saved_tensors.h>

namespace lockstep::detail {

/// Puts lockstep's engine in front of autograd's default one, unless it is there already. It passes
/// all work on to the engine that it found, which may be Python's. It only adds the hooks on saved
/// tensors, and the `on_grad_call` and `on_failure` events of `AutogradListener`.
void install_engine();

/// From inside backward: whether it reaches some leaf both through a node whose name contains
/// `node_name`, and on a path without one.
bool backward_also_goes_around(std::string_view node_name);

/// `autograd::grad` without the `on_grad_call` event. A leaf that is frozen or unused gets an
/// undefined gradient. The result is empty if `output` also depends on a leaf that is not listed.
std::optional<std::vector<at::Tensor>> gradients_of_all_leaves(
    const at::Tensor& output, const at::Tensor& of_output, const std::vector<at::Tensor>& leaves);

/// The hooks that the engine gives this thread's saved tensors, or null.
const SavedTensorHooks*& active_saved_tensor_hooks();

}  // namespace lockstep::detail
