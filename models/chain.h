#pragma once

#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>
#include <lockstep/ops/fused.h>

// What the models are put together from. Feature maps are [batch, H, W, channels].
namespace lockstep::models::detail {

/// A module that only gives its children a prefix, as a ModuleList does.
inline std::shared_ptr<torch::nn::Module> folder(torch::nn::Module& parent,
                                                 const std::string& name) {
  return parent.register_module(name, std::make_shared<torch::nn::Module>());
}

/// As transformers and VMamba start one. VMamba's cut at ±2 is a hundred deviations out.
inline nn::Linear linear(int64_t in, int64_t out, bool bias) {
  return nn::Linear(in, out, nn::LinearOptions{.bias = bias, .init = nn::normal(0.02)});
}

/// For a norm whose result goes straight into a product, and so is written in that product's dtype.
Norm before_product(const nn::LayerNorm& layer, const at::Tensor& x);
/// For one whose result is the residual stream. As with LibTorch's layer_norm, autocast keeps that
/// in fp32 on a GPU.
Norm into_stream(const nn::LayerNorm& layer, const at::Tensor& x);

/// Images [batch, channels, H, W] as a map, in the dtype of the first product.
at::Tensor as_map(const at::Tensor& images);

/// A block of steps that run one after another.
class Chain : public nn::Module, public nn::Block {
 public:
  void add(std::function<at::Tensor(const at::Tensor&)> step) { steps_.push_back(std::move(step)); }

  template <class Layer>
  void add(const std::string& name, Layer layer) {
    register_module(name, layer);
    add([layer](const at::Tensor& x) mutable { return layer(x); });
  }

  void add_norm(const std::string& name, int64_t channels,
                decltype(&into_stream) norm_of = into_stream);
  void add_conv(const std::string& name, int64_t in, int64_t out, nn::Conv2dOptions options);
  /// Halves the map and doubles its channels, through `norm` and `reduction`.
  void add_patch_merging(int64_t channels);

  at::Tensor forward(const at::Tensor& input);

 private:
  std::vector<std::function<at::Tensor(const at::Tensor&)>> steps_;
};

}  // namespace lockstep::models::detail
