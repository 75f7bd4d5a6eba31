#include "means.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::trainer {

void MeanLoss::add(const Loss& loss) {
  sum_.add(loss.sum, loss.count);
  weight_ += loss.weight.value_or(static_cast<double>(loss.count));
}

Mean::Result MeanLoss::reduce(const ProcessGroup& group) const {
  const auto [mean, count] = sum_.reduce(group);
  const double weight = group.reduce(weight_);
  // Losses whose weights sum to 0 get a count of 0, so that the NaN is not taken for divergence.
  if (weight == 0) return {NAN, 0};
  return {mean * (static_cast<double>(count) / weight), count};
}

void Means::add_to(Record& record, const ProcessGroup& group) const {
  const Mean::Result result = loss.reduce(group);
  record.count = result.count;
  record.values.emplace_back("loss", result.value);
  for (const auto& [name, mean] : of_task)
    record.values.emplace_back(name, mean.reduce(group).value);
}

void move_to_host(c10::Device device, const std::vector<at::Tensor*>& tensors) {
  if (device.is_cpu()) return;
  for (at::Tensor* tensor : tensors) {
    if (tensor->defined()) *tensor = tensor->to(at::kCPU, /*non_blocking=*/true);
  }
  c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

}  // namespace lockstep::trainer
