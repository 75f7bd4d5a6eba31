// Each program here is written for one process, in the style of PyTorch's C++ examples, and carries
// its own two ports. For each, the build makes a program that drops the lines that end in "// -"
// and gains those that start with "// +". A mark with "dp" is only for `DataParallel`, and one with
// "ddp" only for `DistributedDataParallel`. test_ports.py compares them with the original.
#pragma once

#include <unistd.h>

#include <torch/torch.h>

namespace port {

/// Rows of two tensors.
class Pairs : public torch::data::Dataset<Pairs> {
 public:
  Pairs(torch::Tensor inputs, torch::Tensor targets)
      : inputs_(std::move(inputs)), targets_(std::move(targets)) {}

  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {inputs_[row], targets_[row]};
  }
  std::optional<size_t> size() const override { return inputs_.size(0); }

  auto stacked() const { return Pairs(*this).map(torch::data::transforms::Stack<>()); }

 private:
  torch::Tensor inputs_;
  torch::Tensor targets_;
};

inline torch::Device default_device() {
  return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
}

/// Unlike Adam, it shows a gradient that is off by a constant factor.
inline torch::optim::SGDOptions sgd(double rate) {
  return torch::optim::SGDOptions(rate).momentum(0.9);
}

/// For the test: every process leaves its own copy of the model in the working folder.
template <class Model>
void leave(const std::string& name, const Model& model) {
  const std::string path = c10::str(name, "-", getpid(), ".pt");
  if constexpr (requires { model.save(path); }) {
    model.save(path);
  } else {
    torch::save(model, path);
  }
}

}  // namespace port
