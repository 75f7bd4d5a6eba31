#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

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
  std::vector<at::Tensor> masters_;
  std::vector<at::Tensor> weights_;
};

}  // namespace lockstep::detail
