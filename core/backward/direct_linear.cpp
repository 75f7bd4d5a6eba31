#include "direct_linear.h"

#include <ATen/autocast_mode.h>

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/replica.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/products.h>

namespace lockstep::detail {
namespace {

at::Tensor place_in_bucket(const at::Tensor& weight) {
  const ParameterState* const parameter = state_of(weight);
  return parameter != nullptr && backward_accumulates_everything()
             ? parameter->replica.reducer().lend(*parameter)
             : at::Tensor();
}

at::Tensor product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const ParameterState* const parameter = state_of(weight);
  const bool worthwhile = parameter != nullptr && parameter->bucket != nullptr &&
                          !parameter->bucket->absorbs() && weight.requires_grad() &&
                          at::GradMode::is_enabled();
  if (!worthwhile) return nn::detail::linear(x, weight, bias);
  nn::detail::LinearShortcuts shortcuts{.gradient_place = place_in_bucket};
  const c10::DeviceType type = weight.device().type();
  if (at::autocast::is_autocast_enabled(type) && weight.scalar_type() == at::kFloat) {
    WeightCasts& casts = parameter->replica.reducer().weight_casts();
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(type);
    shortcuts.cast_weight = casts.take(weight, dtype);
    if (bias.defined()) shortcuts.cast_bias = casts.take(bias, dtype);
  }
  return nn::detail::linear(x, weight, bias, shortcuts);
}

}  // namespace

void write_gradients_into_buckets(torch::nn::Module& model) {
  for (const auto& [prefix, module] : nn::detail::modules_of(model)) {
    auto* const linear = module->as<nn::Linear>();
    if (linear != nullptr) linear->product = product;
  }
}

}  // namespace lockstep::detail
