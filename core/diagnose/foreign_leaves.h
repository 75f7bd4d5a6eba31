#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

class Replica;

/// Looks at the tensors that get gradients but belong to no attached model. That is fine for an
/// input, but a replaced head or an unregistered weight would train differently on each rank.
class ForeignLeaves {
 public:
  /// Throws if the tensor is new and a model's parameters have changed. With `may_warn`, it warns
  /// once of a tensor that keeps coming back.
  void check(const at::Tensor& leaf, const std::vector<Replica*>& replicas, bool may_warn);

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> seen_;
  bool warned_ = false;
};

}  // namespace lockstep::detail
