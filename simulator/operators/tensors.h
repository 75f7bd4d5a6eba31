#pragma once

// Between the dispatcher's GPU tensors and the CPU tensors that compute their values.
#include <ATen/core/stack.h>

#include <lockstep/simulator/machine/access.h>

namespace lockstep::simulator {

using torch::jit::Stack;

/// The defined tensors in an argument or a result, which may be a list.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);

/// The value with each of those tensors replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace);

Access access_to(const at::Tensor& tensor, bool writes);

/// A CPU tensor on the same memory as a GPU tensor. It does not keep that memory from LibTorch's
/// allocator, any more than a queued kernel does.
at::Tensor host_view(const at::Tensor& tensor);

/// Zeroes the memory of an access.
void clear(const Access& access);

}  // namespace lockstep::simulator
