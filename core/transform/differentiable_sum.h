#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

/// Collective, and so is its backward. The sum of a tensor over the ranks. Each rank's input gets
/// the sum of the gradients of all ranks' results.
at::Tensor differentiable_sum(const ProcessGroup& group, const at::Tensor& tensor,
                              const std::string& label);

/// Keeps `scope` alive for as long as the node of a custom function is.
void keep_with_node(torch::autograd::AutogradContext& context, Scope scope);

}  // namespace lockstep::detail
