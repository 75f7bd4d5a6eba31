#include "bucket.h"

#include <fmt/format.h>

#include <lockstep/core/replica.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kSmallestBucket = int64_t{1} << 20;

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

}  // namespace

Bucket::Bucket(Communicator& communicator, std::vector<ParameterState*> parameters, int slices)
    : communicator_(communicator),
      parameters_(std::move(parameters)),
      dtype_(c10::toRealValueType(parameters_.front()->dtype)),
      label_(fmt::format("the bucket of \"{}\"{}", parameters_.front()->name,
                         parameters_.front()->replica.label_suffix())) {
  for (ParameterState* parameter : parameters_) {
    parameter->bucket = this;
    parameter->offset = elements_;
    elements_ += round_up(parameter->elements(), kAlignment);
  }
  elements_ = round_up(elements_, kAlignment * slices);
  own_elements_ = elements_ / slices;
  own_begin_ = own_elements_ * (communicator.rank() % slices);
}

at::Tensor Bucket::own_slice(const at::Tensor& whole_buffer) const {
  return whole_buffer.narrow(0, own_begin_, own_elements_);
}

Collective Bucket::collective_for(const at::Tensor& input) const {
  return {Collective::Kind::reduce_scatter, input, own_slice(input)};
}

void Bucket::send(const Post& post, std::optional<at::ScalarType> compression) {
  wait();
  if (!gradients_.defined()) {
    gradients_ = at::zeros({elements_}, at::dtype(dtype_).device(communicator_.device()));
  }
  const bool compresses = compression && dtype_ == at::kFloat;
  const Collective collective =
      collective_for(compresses ? gradients_.to(*compression) : gradients_);
  in_flight_ = post(collective);
  in_flight_->start();
  if (!compresses && !absorbs()) return;  // The sum arrives where it belongs.
  in_flight_->join = [this, sum = collective.output, join = std::move(in_flight_->join)] {
    if (join) join();
    receive(sum);
  };
  if (absorbs()) gradients_.reset();
}

void Bucket::receive(const at::Tensor& sum) { own_slice(gradients_).copy_(sum); }

void Bucket::wait() {
  if (auto work = std::exchange(in_flight_, {})) work->wait();
}

at::Tensor Bucket::own_gradient(const ParameterState& parameter) const {
  return parameter.own_part_of(own_slice(gradients_));
}

TensorShard Bucket::resting_weights(ParameterState& parameter) {
  return {parameter.tensor.variable_data()};
}

std::vector<std::vector<ParameterState*>> plan_buckets(
    const std::vector<ParameterState*>& parameters, int64_t bucket_bytes) {
  struct Filling {
    size_t index;
    int64_t bytes;
  };
  std::vector<std::vector<ParameterState*>> plan;
  std::map<at::ScalarType, Filling> filling;
  int64_t limit = std::min(kSmallestBucket, bucket_bytes);
  for (size_t index = 0; index < parameters.size(); ++index) {
    ParameterState* const parameter = parameters[index];
    const auto [entry, is_new] =
        filling.try_emplace(c10::toRealValueType(parameter->dtype), Filling{plan.size(), 0});
    if (is_new) plan.emplace_back();
    plan[entry->second.index].push_back(parameter);
    entry->second.bytes += static_cast<int64_t>(parameter->tensor.nbytes());
    // A bias stays with its weight. Its gradient comes as late, and would hold up the next bucket.
    const bool bias_follows = index + 1 < parameters.size() &&
                              parameters[index + 1]->sizes.size() == 1 &&
                              parameter->sizes.size() > 1;
    if (entry->second.bytes < limit || bias_follows) continue;
    filling.erase(entry);
    limit = std::min(limit * 2, bucket_bytes);
  }
  return plan;
}

}  // namespace lockstep::detail
