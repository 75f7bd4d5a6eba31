#pragma once

#include <map>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Replaces each 16-bit tensor with a copy in fp32, in a few launches. Some may be undefined.
void widen_all(std::vector<at::Tensor>& tensors);

/// The fp32 masters of the 16-bit weights in one optimizer step. All tensors are flat.
class MasterWeights {
 public:
  void add(const at::Tensor& master, const at::Tensor& weights);

  /// Before the step. Where a weight is no longer its rounded master, somebody has written to it,
  /// and the master takes that value. No flag can tell, since `.data()` leaves no trace.
  void take_edits() const;
  /// After the step.
  void round_into_weights() const;

 private:
  struct Lists {
    std::vector<at::Tensor> masters;
    std::vector<at::Tensor> weights;
  };

  /// By the weights' dtype. CUDA's `_foreach_copy_` writes all of a list in the dtype of its first.
  std::map<at::ScalarType, Lists> by_dtype_;
};

}  // namespace lockstep::detail
