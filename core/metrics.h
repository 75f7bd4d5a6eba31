#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>

namespace lockstep {

/// A mean over all ranks and batches in which every sample counts once, whatever the split.
class LOCKSTEP_API Mean {
 public:
  struct Result {
    /// NaN if the count is 0.
    double value;
    int64_t count;
  };

  /// Adds the sum of the tensor's elements, on its device, without making the host wait. With a
  /// count of 0 a NaN is left out, as that is what the mean loss of an empty share comes to.
  void add(const at::Tensor& sum, int64_t count);
  void add(double sum, int64_t count);

  /// Collective. The result has the same bits on every rank.
  Result reduce(const ProcessGroup& group, Site = Site::current()) const;

  /// For lockstep's own use.
  at::Tensor& sum_on_device() { return on_device_; }

 private:
  at::Tensor on_device_;
  double on_host_ = 0;
  int64_t count_ = 0;
};

}  // namespace lockstep
