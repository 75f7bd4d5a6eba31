#include "weight_casts.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/core/backward/autograd.h>

namespace lockstep::detail {

at::Tensor WeightCasts::take(const at::Tensor& tensor, at::ScalarType dtype) {
  ParameterState* const parameter = state_of(tensor);
  const c10::impl::VirtualGuardImpl streams(tensor.device().type());
  // A cast that another stream used would need a wait, and a CPU has no launches to save.
  if (tensor.is_cuda() && parameter != nullptr && parameter->bucket != nullptr &&
      streams.getStream(tensor.device()) == streams.getDefaultStream(tensor.device())) {
    if (std::exchange(scope_, scopes) != scopes) clear();
    const std::scoped_lock lock(mutex_);
    parameter->is_of_linear = true;
    if (buckets_.insert(parameter->bucket).second) cast_bucket(*parameter->bucket, dtype);
    const auto entry = casts_.extract(parameter);
    if (entry && entry.mapped().source == WriteMark(tensor) &&
        entry.mapped().values.scalar_type() == dtype)
      return entry.mapped().values;
  }
  return tensor.detach().to(dtype);
}

void WeightCasts::clear() {
  const std::scoped_lock lock(mutex_);
  buckets_.clear();
  casts_.clear();
}

void WeightCasts::cast_bucket(const Bucket& bucket, at::ScalarType dtype) {
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  for (const ParameterState* parameter : bucket.parameters()) {
    if (!parameter->is_of_linear || !parameter->unchanged()) continue;
    targets.push_back(at::empty_like(sources.emplace_back(parameter->tensor.detach()), dtype));
    casts_[parameter] = {WriteMark(parameter->tensor), targets.back()};
  }
  if (!sources.empty()) at::_foreach_copy_(targets, sources);
}

}  // namespace lockstep::detail
