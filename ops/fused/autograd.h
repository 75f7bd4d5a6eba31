#pragma once

#include <torch/autograd.h>

namespace lockstep::models::detail {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A kernel's gradients have no graph, so `create_graph` differentiates the plain version. An
/// undefined input gets an undefined gradient.
inline variable_list backward_of_plain(
    const variable_list& inputs, const at::Tensor& of_output,
    const std::function<at::Tensor(const variable_list&)>& plain) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  variable_list all(inputs.size());
  variable_list defined;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& input = inputs[index];
    if (!input.defined()) continue;
    // The aliases keep the inputs apart, even if one was computed from another.
    defined.push_back(all[index] =
                          input.requires_grad() ? input.alias() : input.detach().requires_grad_());
  }
  const variable_list gradients =
      torch::autograd::grad({plain(all)}, defined, {of_output}, true, /*create_graph=*/true);
  auto next = gradients.begin();
  for (at::Tensor& each : all) {
    if (each.defined()) each = *next++;
  }
  return all;
}

/// Autograd takes an absent input only in this form.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

/// Throws unless all tensors that are defined are on the first one's device.
inline void check_one_device(const char* name, std::initializer_list<at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(!tensor.defined() || tensor.device() == tensors.begin()->device(), name,
                ": Expected all tensors to be on the same device, but found ",
                tensors.begin()->device(), " and ", tensor.device(), ".");
  }
}

}  // namespace lockstep::models::detail
