#pragma once

#include <c10/core/Event.h>

#include <lockstep/core/tensors/storage.h>

namespace lockstep::detail {

/// A tensor on its way to the host, behind the work that computes it. A tensor that is on the CPU
/// already is not copied.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& tensor)
      : on_host_(tensor.contiguous().to(at::kCPU, /*non_blocking=*/true)) {
    if (!tensor.is_cpu())
      arrives_.emplace(tensor.device().type()).record(current_stream(tensor.device()));
  }

  /// It does not wait.
  bool has_arrived() const {
    if (arrives_ && arrives_->query()) arrives_.reset();
    return !arrives_;
  }
  /// Returns the contiguous values. It waits, unless they are known to have arrived.
  const at::Tensor& wait() const {
    if (arrives_) arrives_->synchronize();
    arrives_.reset();
    return on_host_;
  }

 private:
  at::Tensor on_host_;
  mutable std::optional<c10::Event> arrives_;
};

}  // namespace lockstep::detail
