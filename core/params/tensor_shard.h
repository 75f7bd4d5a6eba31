#pragma once

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

/// What this rank holds of a tensor that may be spread over the ranks.
struct TensorShard {
  /// The whole tensor. If `begin` is set, it is instead a flat range of the tensor's elements, in
  /// the order of its memory.
  at::Tensor values;
  std::optional<int64_t> begin = {};
  /// Those of the whole tensor, if `begin` is set. A complex one is described as pairs of reals.
  std::vector<int64_t> sizes = {};
  std::vector<int64_t> strides = {};

  bool is_whole() const { return !begin; }
  /// The same range of another tensor of that shape.
  TensorShard with(at::Tensor other) const { return {std::move(other), begin, sizes, strides}; }
  /// Takes this shard's values from the whole tensor.
  void copy_from(const at::Tensor& whole) const;
};

/// This rank's shard of a parameter or buffer. Writing to it changes the model, unseen by autograd.
TensorShard shard_of(const at::Tensor& tensor);

/// The whole value of a tensor. Collective if it is spread over the ranks.
at::Tensor assemble(const ProcessGroup& group, const TensorShard& shard, bool is_complex);
/// The same for a parameter or buffer.
at::Tensor assemble(const ProcessGroup& group, const at::Tensor& tensor);

/// A parameter that stays sharded after its model was detached points to this storage. It throws
/// `message` on every use, but `shard_of` still finds the shard in it.
c10::Storage storage_for_detached(TensorShard shard, size_t bytes, std::string message);

/// Collective if the parameter has such a storage, in which case it becomes whole again.
void restore_if_detached(const ProcessGroup& group, const at::Tensor& parameter);

}  // namespace lockstep::detail
