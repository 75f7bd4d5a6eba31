#pragma once

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

/// What this rank holds of a tensor that may be spread over the ranks.
struct Part {
  /// The whole tensor, or with `begin` a flat run of its elements in the order of its memory.
  at::Tensor values;
  std::optional<int64_t> begin = {};
  /// Of the whole tensor, if there is a `begin`.
  std::vector<int64_t> sizes = {};
  std::vector<int64_t> strides = {};

  /// The same run of another tensor of that shape.
  Part with(at::Tensor other) const { return {std::move(other), begin, sizes, strides}; }
  /// Takes this part's values from the whole tensor.
  void copy_from(const at::Tensor& whole) const;
};

/// Of a parameter or buffer. Writing to it changes the model, unseen by autograd.
Part part_of(const at::Tensor& tensor);

/// The whole tensor. Collective if it is spread.
at::Tensor assemble(const ProcessGroup& group, const Part& part);

/// The memory of a dense tensor as a flat one.
inline at::Tensor memory_of(const at::Tensor& dense) {
  return dense.variable_data().as_strided({dense.numel()}, {1});
}

}  // namespace lockstep::detail
