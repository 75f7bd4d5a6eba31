#include <lockstep/core/optim/flat_optimizer.h>
#include <lockstep/core/precision.h>

namespace lockstep {

LossScaler::LossScaler(ProcessGroup group, LossScalerOptions options)
    : group_(std::move(group)),
      options_(options),
      coordinator_(detail::BackwardCoordinator::of(group_)),
      scale_(at::full({}, options.initial_scale, at::dtype(at::kFloat).device(group_.device()))),
      good_steps_(scale_.new_zeros({}, at::kInt)) {
  if (!(options.initial_scale > 0 && options.growth_factor > 1 && options.backoff_factor > 0 &&
        options.backoff_factor < 1 && options.growth_interval > 0)) {
    throw std::invalid_argument(
        "a loss scaler needs a positive scale and interval, a growth factor "
        "above 1, and a backoff factor between 0 and 1.");
  }
  coordinator_->expects_overflows = true;
}

at::Tensor LossScaler::scale(const at::Tensor& loss) const {
  return loss.defined() ? loss * scale_ : loss;
}

void LossScaler::unscale(torch::optim::Optimizer& optimizer, Site site) {
  at::Tensor& found_inf = found_inf_[&optimizer];
  if (found_inf.defined()) return;
  const detail::PlainOperators plain;
  std::vector<at::Tensor> gradients;
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    gradients = ours->flat_->gradients(ours->flat_groups());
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
    if (!gradient.defined() || gradient.numel() == 0) continue;
    const at::Tensor values = detail::as_real(gradient.is_sparse() ? gradient._values() : gradient);
    by_dtype[values.scalar_type()].push_back(values);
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
  const at::Tensor& found_inf = found_inf_[&optimizer];
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    ours->flat_->overflowed = found_inf;
    optimizer.step();
  } else if (found_inf.item<float>() == 0) {
    optimizer.step();
  }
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
