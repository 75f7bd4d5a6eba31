#pragma once

#include <torch/torch.h>

/// Points in a square, each labelled with the ring around the centre that it lies in.
class Rings : public torch::data::Dataset<Rings> {
 public:
  explicit Rings(int64_t size)
      : points_((torch::rand({size, 2}) * 4) - 2),
        labels_(points_.norm(2, 1).to(torch::kLong).clamp_max(2)) {}

  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {points_[row], labels_[row]};
  }
  std::optional<size_t> size() const override { return points_.size(0); }

  double accuracy_of(torch::nn::Sequential& model, torch::Device device) const {
    const torch::NoGradGuard no_grad;
    const auto right = model->forward(points_.to(device)).argmax(1) == labels_.to(device);
    return right.to(torch::kDouble).mean().item<double>();
  }

 private:
  torch::Tensor points_;
  torch::Tensor labels_;
};
