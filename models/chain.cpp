#include "chain.h"

#include <ATen/autocast_mode.h>

namespace lockstep::models::detail {

Norm before_product(const nn::LayerNorm& layer, const at::Tensor& x) {
  return {layer->weight, layer->bias, product_dtype(x)};
}

Norm into_stream(const nn::LayerNorm& layer, const at::Tensor& x) {
  const bool widens =
      x.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA) && x.scalar_type() != at::kDouble;
  return {layer->weight, layer->bias, widens ? at::kFloat : x.scalar_type()};
}

at::Tensor as_map(const at::Tensor& images) {
  return images.permute({0, 2, 3, 1})
      .to(product_dtype(images), false, false, at::MemoryFormat::Contiguous)
      .contiguous();
}

void Chain::add_norm(const std::string& name, int64_t channels, decltype(&into_stream) norm_of) {
  const nn::LayerNorm layer = register_module(name, nn::LayerNorm(channels));
  add([layer, norm_of](const at::Tensor& x) {
    return detail::add_norm(x, {}, norm_of(layer, x)).normed;
  });
}

void Chain::add_conv(const std::string& name, int64_t in, int64_t out, nn::Conv2dOptions options) {
  options.layout = at::MemoryFormat::ChannelsLast;
  nn::Conv2d conv = register_module(name, nn::Conv2d(in, out, options));
  // Permuting gives LibTorch a channels-last tensor, so nothing is copied either way.
  add([conv](const at::Tensor& x) mutable {
    return conv(x.permute({0, 3, 1, 2})).permute({0, 2, 3, 1});
  });
}

void Chain::add_patch_merging(int64_t channels) {
  add([](const at::Tensor& x) {
    const at::Tensor even = at::constant_pad_nd(x, {0, 0, 0, x.size(2) % 2, 0, x.size(1) % 2});
    return even.unflatten(2, {even.size(2) / 2, 2})
        .unflatten(1, {even.size(1) / 2, 2})
        .permute({0, 1, 3, 4, 2, 5})
        .flatten(3);
  });
  add_norm("norm", 4 * channels, before_product);
  add("reduction", linear(4 * channels, 2 * channels, false));
}

at::Tensor Chain::forward(const at::Tensor& input) {
  return run({input}, [this](const Tensors& in) {
    at::Tensor x = in[0];
    for (const auto& step : steps_) x = step(x);
    return x;
  });
}

}  // namespace lockstep::models::detail
