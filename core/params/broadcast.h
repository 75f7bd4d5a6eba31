#pragma once

#include <lockstep/comm/communicator.h>

namespace lockstep::detail {

/// The dense tensors that hold a tensor's values, each of which can be written to, unseen by
/// autograd. A sparse tensor has several, and an expanded one has one that is smaller.
std::vector<at::Tensor> dense_parts_of(const at::Tensor& tensor);

/// Collective. Gives every rank the values that `root` has, unseen by autograd.
void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info);

}  // namespace lockstep::detail
