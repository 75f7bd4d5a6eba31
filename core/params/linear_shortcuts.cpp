#include "linear_shortcuts.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/replica.h>
#include <lockstep/ops/products.h>

namespace lockstep::detail {
namespace {

at::Tensor place_in_bucket(const at::Tensor& weight) {
  const Parameter* const parameter = find_parameter(weight);
  return parameter != nullptr && backward_accumulates_everything() ? parameter->gradient->lend()
                                                                   : at::Tensor();
}

at::Tensor product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const bool trains = has_graph(weight);
  const Parameter* const parameter = trains ? find_parameter(weight) : nullptr;
  if (parameter == nullptr || parameter->bucket == nullptr)
    return nn::detail::linear(x, weight, bias);
  nn::detail::LinearShortcuts shortcuts{.gradient_place = place_in_bucket};
  const at::ScalarType dtype = autocast_dtype(weight.device().type());
  if (dtype != at::kFloat && weight.scalar_type() == at::kFloat) {
    shortcuts.cast_weight = parameter->replica.weight_casts.take(weight, dtype);
    if (bias.defined()) shortcuts.cast_bias = parameter->replica.weight_casts.take(bias, dtype);
  }
  return nn::detail::linear(x, weight, bias, shortcuts);
}

}  // namespace

// A weight that is gathered for each use gets no shortcuts, since a kept cast would stay whole.
void use_linear_shortcuts(const ModelView& model) {
  for (const ModelView::Entry& entry : model.layers()) {
    nn::LinearImpl* const linear = entry.layer->linear();
    if (linear != nullptr)
      linear->product = shard_of(linear->weight).is_whole() ? product : nullptr;
  }
}

at::Tensor WeightCasts::take(const at::Tensor& tensor, at::ScalarType dtype) {
  // A CPU has no launches to save, and a cast that another stream used would need a wait.
  const Parameter* const parameter = tensor.is_cuda() ? find_parameter(tensor) : nullptr;
  if (parameter == nullptr || parameter->bucket == nullptr ||
      current_stream(tensor.device()) !=
          c10::impl::VirtualGuardImpl(at::kCUDA).getDefaultStream(tensor.device())) {
    return tensor.detach().to(dtype);
  }
  if (std::exchange(autocasts_begun_, autocasts_begun()) != autocasts_begun()) clear();
  const std::scoped_lock lock(mutex_);
  of_linear_layers_.insert(parameter);
  if (cast_buckets_.insert(parameter->bucket).second) {
    Copies copies;
    for (const Parameter* each : parameter->bucket->parameters()) {
      if (!of_linear_layers_.contains(each) || !each->unchanged()) continue;
      const at::Tensor source = each->tensor.detach();
      casts_[each] = {copies.add(at::empty_like(source, dtype), source), WriteMark(each->tensor)};
    }
    copies.run();
  }
  if (const auto entry = casts_.extract(parameter)) {
    const auto& [cast, mark] = entry.mapped();
    if (mark == WriteMark(tensor) && cast.scalar_type() == dtype) return cast;
  }
  return tensor.detach().to(dtype);
}

void WeightCasts::clear() {
  const std::scoped_lock lock(mutex_);
  cast_buckets_.clear();
  casts_.clear();
}

}  // namespace lockstep::detail
