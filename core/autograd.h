#pragma once

#include <functional>
#include <memory>

#include <lockstep/comm/process_group.h>

// All that lockstep uses of autograd's internals, which change between versions of LibTorch.
namespace lockstep::detail {

struct Slot;

/// Calls `hook` whenever backward has accumulated a gradient, possibly an undefined one, into the
/// parameter. A hook that was there before runs first, and is put back when the result ends.
Scope hook_gradient(const at::Tensor& parameter, Slot& slot, std::function<void()> hook);

/// The slot that `hook_gradient` tied to this tensor, or null.
Slot* slot_of(const at::Tensor& parameter);

/// From inside backward: runs `callback` once the outermost backward has ended. If backward throws
/// instead, the callback is destroyed without a call.
void at_end_of_backward(std::function<void()> callback);

/// Tells one run of backward from another.
int current_backward();

/// From inside backward: whether its gradients go to `.grad` and nowhere else. That is not so in
/// `autograd::grad`, or with `create_graph`.
bool backward_only_accumulates();

/// Calls `observer` inside any backward, on any thread, that reaches a leaf without a slot.
Scope observe_foreign_leaves(std::function<void(const at::Tensor&)> observer);

}  // namespace lockstep::detail
