#pragma once

#include <lockstep/core/archive.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/export.h>

namespace lockstep {

/// An exponential moving average of a model's parameters and buffers, in at least fp32. It starts
/// from the weights that the ranks have agreed on, and is sharded as they are.
class LOCKSTEP_API Ema {
 public:
  Ema(const DistributedDataParallel& ddp, double decay);

  /// After each optimizer step: average = decay · average + (1 − decay) · model. Integer buffers
  /// are copied.
  void update();

  /// While the result lives the model has the averaged weights, to be evaluated, saved or copied.
  /// Not collective.
  [[nodiscard]] Scope swap_in();

  void checkpoint(Archive& archive);

 private:
  struct Entry {
    std::string name;
    at::Tensor tensor;
    at::Tensor average;
  };

  void refresh_buffers();

  std::shared_ptr<detail::Replica> replica_;
  double decay_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep
