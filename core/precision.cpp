#include "precision.h"

#include <ATen/autocast_mode.h>

#include <lockstep/core/optimizer.h>
#include <lockstep/core/passes.h>

namespace lockstep {

Autocast::Autocast(c10::Device device, at::ScalarType dtype)
    : type_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(type_)),
      earlier_dtype_(at::autocast::get_autocast_dtype(type_)) {
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
    throw std::invalid_argument("autocast takes kBFloat16, kHalf, or kFloat for none.");
  }
  at::autocast::set_autocast_enabled(type_, dtype != at::kFloat);
  if (dtype != at::kFloat) at::autocast::set_autocast_dtype(type_, dtype);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // The cache holds 16-bit copies of the weights, which the next optimizer step outdates.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(type_, was_enabled_);
  at::autocast::set_autocast_dtype(type_, earlier_dtype_);
}

LossScaler::LossScaler(ProcessGroup group, LossScalerOptions options)
    : group_(std::move(group)),
      options_(options),
      scale_(at::full({}, options.initial_scale, at::dtype(at::kFloat).device(group_.device()))),
      good_steps_(scale_.new_zeros({}, at::kInt)) {
  if (!(options.initial_scale > 0 && options.growth_factor > 1 && options.backoff_factor > 0 &&
        options.backoff_factor < 1 && options.growth_interval > 0)) {
    throw std::invalid_argument(
        "a loss scaler needs a positive scale and interval, a growth factor "
        "above 1, and a backoff factor between 0 and 1.");
  }
  const auto passes = detail::Passes::of(group_);
  passes->expect_overflows();
  registration_ = passes;
}

at::Tensor LossScaler::scale(const at::Tensor& loss) const {
  return loss.defined() ? loss * scale_ : loss;
}

void LossScaler::unscale(torch::optim::Optimizer& optimizer, Site site) {
  at::Tensor& found_inf = found_inf_[&optimizer];
  if (found_inf.defined()) return;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    gradients = ours->own_gradients();
  } else {
    std::set<const void*> seen;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (seen.insert(parameter.unsafeGetTensorImpl()).second)
          gradients.push_back(parameter.grad());
      }
    }
  }
  std::map<at::ScalarType, std::vector<at::Tensor>> by_dtype;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined() && gradient.numel() > 0)
      by_dtype[gradient.scalar_type()].push_back(gradient);
  }
  found_inf = at::zeros_like(scale_);
  const at::Tensor inverse = scale_.to(at::kDouble).reciprocal().to(at::kFloat);
  for (const auto& [dtype, list] : by_dtype) {
    if (dtype == at::kBFloat16) {
      throw std::invalid_argument("bf16 gradients need no loss scaler. Use it with fp16 only.");
    }
    at::_amp_foreach_non_finite_check_and_unscale_(list, found_inf, inverse);
  }
  group_.all_reduce(found_inf, Reduce::max, site);
}

void LossScaler::step(torch::optim::Optimizer& optimizer, Site site) {
  unscale(optimizer, site);
  const bool skips_by_itself = dynamic_cast<Optimizer*>(&optimizer) != nullptr;
  if (skips_by_itself || found_inf_[&optimizer].item<float>() == 0) optimizer.step();
}

void LossScaler::update() {
  if (found_inf_.empty()) throw std::invalid_argument("call the scaler's step() before update().");
  const at::Tensor any = at::zeros_like(scale_);
  for (const auto& [optimizer, found_inf] : std::exchange(found_inf_, {})) any.add_(found_inf);
  at::_amp_update_scale_(scale_, good_steps_, any, options_.growth_factor, options_.backoff_factor,
                         options_.growth_interval);
}

void LossScaler::checkpoint(Archive& archive) {
  archive.field("scale", scale_);
  archive.field("good_steps", good_steps_);
}

}  // namespace lockstep
