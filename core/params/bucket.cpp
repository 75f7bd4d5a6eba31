#include "bucket.h"

#include <fmt/format.h>

#include <lockstep/core/params/replica.h>

namespace lockstep::detail {

Bucket::Bucket(std::vector<Parameter*> parameters, int slices)
    : parameters_(std::move(parameters)),
      replica_(parameters_.front()->replica),
      communicator_(replica_.communicator()),
      dtype_(c10::toRealValueType(parameters_.front()->dtype)),
      label_(fmt::format("the bucket of \"{}\"{}", parameters_.front()->name, replica_.suffix)) {
  constexpr int64_t kAlignment = 64;
  const auto round_up = [](int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
  };
  for (Parameter* parameter : parameters_) {
    parameter->bucket = this;
    parameter->offset = elements_;
    elements_ += round_up(parameter->elements(), kAlignment);
  }
  elements_ = round_up(elements_, kAlignment * slices);
  own_elements_ = elements_ / slices;
  own_begin_ = own_elements_ * (communicator_.rank() % slices);
}

at::Tensor Bucket::own_slice(const at::Tensor& whole_buffer) const {
  return whole_buffer.narrow(0, own_begin_, own_elements_);
}

Collective Bucket::collective_for(const at::Tensor& input) const {
  return {Collective::Kind::reduce_scatter, input, own_slice(input)};
}

void Bucket::collect_gradients() {
  Copies copies;
  for (const Parameter* parameter : parameters_) parameter->gradient->move_into_bucket(copies);
  copies.run();
}

void Bucket::send(const Post& post) {
  wait();
  collect_gradients();
  for (const Parameter* parameter : parameters_) parameter->gradient->send();
  has_left = true;
  const auto& compression = replica_.options.compression;
  const Collective collective = collective_for(
      compression && dtype_ == at::kFloat ? outgoing().to(*compression) : outgoing());
  in_flight_ = post(collective, label_);
  in_flight_->start();
  if (same_storage(collective.output, gradients_)) return;
  in_flight_->join = [this, sum = collective.output, join = std::move(in_flight_->join)] {
    if (join) join();
    receive(sum);
  };
}

void Bucket::wait() {
  if (auto work = std::exchange(in_flight_, {})) work->wait();
}

void Bucket::sum_late(const std::vector<Parameter*>& late, const Post& post) {
  for (const Parameter* parameter : late) {
    const at::Tensor sum = parameter->gradient->take_late();
    const std::string label = fmt::format("the late gradient of \"{}\"", parameter->name);
    post({Collective::Kind::all_reduce, sum, sum}, label).wait();
    // Of a reduce-scattered bucket only this rank's slice counts, and it gets its part too.
    parameter->part_of(gradients_).add_(sum);
  }
}

at::Tensor Bucket::own_gradient(const Parameter& parameter) const {
  return parameter.own_part_of(own_slice(gradients_));
}

}  // namespace lockstep::detail
