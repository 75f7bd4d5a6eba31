#include "replicated.h"

#include <lockstep/core/replica.h>

namespace lockstep::detail {
namespace {

class ReplicatedBucket final : public Bucket {
 public:
  ReplicatedBucket(Communicator& communicator, std::vector<ParameterState*> parameters)
      : Bucket(communicator, std::move(parameters), /*slices=*/1) {
    gradients_ = communicator.allocate(elements_, dtype_);
  }

  void take_back() override { gradients_.div_(communicator_.size()); }

 private:
  Collective collective_for(const at::Tensor& input) const override {
    return {Collective::Kind::all_reduce, input, input};
  }
};

}  // namespace

std::unique_ptr<Bucket> Replicated::make_bucket(std::vector<ParameterState*> parameters) {
  return std::make_unique<ReplicatedBucket>(replica_.communicator(), std::move(parameters));
}

// The optimizer's state keeps the order of elements that the parameter had when it was attached. If
// the parameter has another order now, the step works on a copy.
at::Tensor Replicated::own_weights(ParameterState& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  if (parameter.is_laid_out(tensor)) return memory_of(tensor);
  return memory_of(
      at::empty_strided(parameter.sizes, parameter.strides, tensor.options()).copy_(tensor));
}

void Replicated::store(ParameterState& parameter, const at::Tensor& own_weights) {
  if (same_storage(own_weights, parameter.tensor)) return;
  parameter.tensor.variable_data().copy_(parameter.shaped(own_weights));
}

TensorShard Replicated::shard_of_state(const ParameterState& parameter,
                                       const at::Tensor& values) const {
  if (at::isComplexType(parameter.dtype)) return {parameter.shaped(values)};
  return {values.as_strided(parameter.sizes, parameter.strides)};
}

}  // namespace lockstep::detail
