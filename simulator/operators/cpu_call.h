#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <lockstep/simulator/operators/stand_ins.h>
#include <lockstep/simulator/operators/tensors.h>

namespace lockstep::simulator {

/// One call of a GPU operator, restated for the CPU. It holds views of the GPU tensors and copies
/// of all else, so it may run later and on another thread.
class CpuCall {
 public:
  /// `written` says for each argument whether the operator writes to it.
  CpuCall(const c10::OperatorHandle& op, const StandIn& stand_in, const Stack& arguments,
          std::vector<bool> written, PhiloxState random);

  /// Writes to the arguments, and returns the results as CPU tensors.
  Stack run() const;
  const Stack& arguments() const { return arguments_; }

 private:
  bool computes_in_fp32() const;
  c10::IValue argument_for_cpu(size_t index) const;

  c10::OperatorHandle op_;
  const StandIn* stand_in_;
  Stack arguments_;
  std::vector<bool> written_;
  PhiloxState random_;
};

/// Whether `CpuCall` can compute the operator.
bool has_values(const c10::OperatorHandle& op, const StandIn& stand_in);

/// Copies a CPU result into the `host_view` of the tensor that CUDA's host code allocated for it,
/// which has CUDA's dtype and strides.
void store(const at::Tensor& target, const at::Tensor& value);

}  // namespace lockstep::simulator
