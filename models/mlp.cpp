#include "mlp.h"

#include <lockstep/models/dropout.h>

namespace lockstep::models {

class MlpImpl::Layer : public nn::LinearImpl, public nn::Block {
 public:
  /// Without `dropout` it is the last layer, and has no activation either.
  Layer(int64_t in, int64_t out, std::optional<double> dropout)
      : LinearImpl(in, out), dropout_(dropout) {}

  at::Tensor apply(const at::Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      const at::Tensor y = forward(in[0]);
      return dropout_ ? models::dropout(at::gelu(y), *dropout_, is_training()) : y;
    });
  }

 private:
  std::optional<double> dropout_;
};

MlpImpl::MlpImpl(const MlpOptions& options) {
  int64_t in = options.inputs;
  for (const int64_t out : options.hidden) {
    layers_.push_back(std::make_shared<Layer>(std::exchange(in, out), out, options.dropout));
  }
  layers_.push_back(std::make_shared<Layer>(in, options.outputs, std::nullopt));
  const auto list = register_module("layers", std::make_shared<torch::nn::Module>());
  for (size_t index = 0; index < layers_.size(); ++index) {
    list->register_module(std::to_string(index), layers_[index]);
  }
}

at::Tensor MlpImpl::forward(const at::Tensor& input) {
  at::Tensor x = input.dim() > 1 ? input.flatten(1) : input.unsqueeze(1);
  for (const auto& layer : layers_) x = layer->apply(x);
  return x;
}

}  // namespace lockstep::models
