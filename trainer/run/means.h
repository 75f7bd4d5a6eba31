#pragma once

#include <lockstep/trainer/record.h>
#include <lockstep/trainer/task.h>

namespace lockstep::trainer {

/// The mean of losses over all ranks, by their weights if they have any.
class MeanLoss {
 public:
  void add(const Loss& loss);
  /// Collective.
  Mean::Result reduce(const ProcessGroup& group) const;
  at::Tensor& sum_on_device() { return sum_.sum_on_device(); }

 private:
  Mean sum_;
  double weight_ = 0;
};

/// The loss and the task's means, over the micro-batches of a step or of a validation.
struct Means {
  /// Collective. The record gets the loss and its count, and then the rest.
  void add_to(Record& record, const ProcessGroup& group) const;

  MeanLoss loss;
  std::map<std::string, Mean> of_task;
};

/// Copies the tensors to the host with one wait for the device. `item` would wait for each.
void move_to_host(c10::Device device, const std::vector<at::Tensor*>& tensors);

}  // namespace lockstep::trainer
