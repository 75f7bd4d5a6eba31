#include "sharded_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {

std::string ShardedGradient::why_hidden() const {
  return fmt::format(
      "the gradient of \"{}\" is sharded, so .grad cannot be used. Follow each synchronised "
      "backward with a step of lockstep's AdamW or SGD, clip with its clip_norm and zero with its "
      "own zero_grad, or train without sharding.",
      parameter_.name);
}

bool ShardedGradient::is_used() const {
  return is_pending() || (state() == GradientState::zero && parameter_.bucket != nullptr);
}

void ShardedGradient::notice_assignment() {
  if (!grad().defined() || !parameter_.tensor.requires_grad()) return;
  // Zeros are what `zero_grad(false)` makes of a gradient from before the model was attached.
  if (!is_all_zeros(grad())) refuse_write();
  grad().reset();
  apply(Event::zero);
}

void ShardedGradient::begin(const Start& /*start*/) {
  if (state() == GradientState::reduced) {
    throw std::invalid_argument(fmt::format(
        "the sharded gradient of \"{}\" has not been used. With sharding, call step() or "
        "zero_grad() after each synchronised backward, and accumulate under no_sync.",
        parameter_.name));
  }
  if (state() == GradientState::applied) apply(Event::clear);
  if (!is_pending()) began_as_zeros_ = state() == GradientState::zero;
}

void ShardedGradient::refuse_graph() {
  if (!grad().defined() || !grad().requires_grad()) return;
  grad() = grad().detach();
  if (!is_pending()) apply(Event::accumulate);
  throw std::invalid_argument(fmt::format(
      "the gradient of \"{}\" is sharded, so backward cannot give it a graph with create_graph. "
      "Take derivatives of derivatives with torch::autograd::grad.",
      parameter_.name));
}

void ShardedGradient::after_accumulate() {
  refuse_graph();
  Gradient::after_accumulate();
}

void ShardedGradient::publish(bool used) {
  show();
  hidden_values_.reset();
  if (is_pending()) grad().reset();
  if (window_ && window_->in_use()) {
    window_->revoke(fmt::format(
        "this tensor was the gradient of \"{}\" under no_sync, which has been sharded since. Clone "
        "it before the synchronised backward, or train without sharding.",
        parameter_.name));
  }
  if (used) {
    apply(Event::reduce);
    hide();
  } else if (is_pending()) {
    apply(began_as_zeros_ ? Event::zero : Event::clear);
  }
}

ReducedGradient ShardedGradient::reduced() const {
  // `notice_assignment` has passed over a frozen parameter.
  if (grad().defined() && !is_hidden() && !is_all_zeros(grad())) refuse_write();
  const bool is_sum = state() == GradientState::reduced;
  if (!is_sum && !is_used()) return {};
  const at::Tensor own = parameter_.bucket->own_gradient(parameter_);
  const at::Tensor values = is_sum ? own : at::zeros_like(own);
  return {values, values, is_sum};
}

// After a step there is no gradient, even if it was only the zeros of `zero_grad(false)`.
void ShardedGradient::step() {
  show();
  if (state() == GradientState::reduced || state() == GradientState::zero) apply(Event::step);
}

void ShardedGradient::zero(bool set_to_none) {
  show();
  hidden_values_.reset();
  const bool exists = state() != GradientState::none || grad().defined();
  grad().reset();
  apply(exists && !set_to_none ? Event::zero : Event::clear);
}

// The weights live in one flat buffer, so that one all-gather updates them in place.
class ShardedOptimizer::WeightsBucket final : public Bucket {
 public:
  WeightsBucket(std::vector<Parameter*> parameters, int ranks)
      : Bucket(std::move(parameters), ranks) {
    gradients_ = communicator_.allocate(elements_, dtype_);
    weights_ = communicator_.allocate(elements_, dtype_);
    own_weights_ = own_slice(weights_);
    mirrors_ = communicator_.mirrors_of(own_weights_);
    for (const Parameter* parameter : parameters_)
      windows_.emplace_back(parameter->part_of(weights_));
    collect_weights();
  }

  void take_back() override {
    gradients_.slice(0, 0, own_begin()).zero_();
    gradients_.slice(0, own_begin() + own_weights_.numel()).zero_();
  }

  // A parameter that has a storage to itself moves into the buffer, and its aliases follow. One
  // that is a view of other memory, as an LSTM's flattened weights are, is copied in and out at
  // each step.
  void collect_weights() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const Parameter& parameter = *parameters_[index];
      const at::Tensor& tensor = parameter.tensor;
      BucketWindow& window = windows_[index];
      if (is_resident(index)) continue;
      const c10::Storage& storage = tensor.storage();
      if (parameter.is_laid_out(tensor) && storage.resizable() &&
          storage.nbytes() == tensor.nbytes()) {
        window.adopt(storage);
      } else {
        window.vacate();
        parameter.shaped(window.memory()).copy_(tensor);
      }
    }
  }

  PendingWork share_weights() {
    return communicator_.post({Collective::Kind::all_gather, own_weights_, weights_},
                              {.label = label(), .site = replica_.site});
  }

  void hand_out_weights() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      if (is_resident(index)) continue;
      const Parameter& parameter = *parameters_[index];
      shard_of(parameter.tensor).copy_from(parameter.shaped(windows_[index].memory()));
    }
  }

 private:
  bool is_resident(size_t index) const {
    const Parameter& parameter = *parameters_[index];
    return windows_[index].holds(parameter.tensor) && parameter.is_laid_out(parameter.tensor);
  }

  at::Tensor weights_;
  std::deque<BucketWindow> windows_;
};

ShardedOptimizer::ShardedOptimizer(Replica& replica) : Layout(replica) {
  for (Parameter& each : replica.parameters)
    each.gradient = std::make_unique<ShardedGradient>(each);
}

void ShardedOptimizer::check_left_out(const Parameter& parameter) const {
  throw std::invalid_argument(fmt::format(
      "parameter \"{}\" is trainable, but not in the optimizer. With sharding, one optimizer "
      "takes them all: add it, in a group of its own if need be, or freeze it.",
      parameter.name));
}

std::unique_ptr<Bucket> ShardedOptimizer::make_bucket(std::vector<Parameter*> parameters) {
  auto bucket = std::make_unique<WeightsBucket>(std::move(parameters), replica_.group.size());
  weights_buckets_.push_back(bucket.get());
  return bucket;
}

// Each rank's slice overwrites the other ranks' copies of it. If the ranks had edited the weights
// differently, or had other rates, the result would be a mixture that no later comparison could
// find.
bool ShardedOptimizer::begin_step(const std::vector<double>& rates) {
  bool edited = !std::ranges::equal(marks_, replica_.parameters, {}, {},
                                    [](const Parameter& each) { return WriteMark(each.tensor); });
  if (edited) refuse_overlap(replica_.select(&Parameter::bucket));
  // Once the ranks have met, they may write to each other's buffers.
  for (WeightsBucket* bucket : weights_buckets_) bucket->collect_weights();
  const auto all = replica_.communicator().gather(
      {.operation = "the optimizer's step" + replica_.suffix, .site = replica_.site},
      wire::pack(edited, rates));
  const auto first_rates = std::get<1>(wire::read<bool, std::vector<double>>(all[0]));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto [edited_there, its_rates] = wire::read<bool, std::vector<double>>(all[rank]);
    edited |= edited_there;
    if (its_rates == first_rates) continue;
    replica_.communicator().throw_everywhere<std::runtime_error>(fmt::format(
        "the replicas have drifted apart: the learning rates are {} on rank {} but {} on rank 0. "
        "Give a scheduler the same metric on every rank, such as one from group.reduce.",
        its_rates, rank, first_rates));
  }
  mirrored_.clear();
  to_gather_.clear();
  return edited;
}

at::Tensor ShardedOptimizer::own_weights(Parameter& parameter) {
  return parameter.own_part_of(parameter.bucket->own_weights());
}

std::vector<at::Tensor> ShardedOptimizer::take_mirrors(Parameter& parameter) {
  std::vector<at::Tensor> mirrors = parameter.bucket->mirrors();
  for (at::Tensor& mirror : mirrors) mirror = parameter.own_part_of(mirror);
  if (!mirrors.empty()) mirrored_.insert(&parameter);
  return mirrors;
}

void ShardedOptimizer::store(Parameter& parameter, const at::Tensor& /*own_weights*/) {
  if (!mirrored_.contains(&parameter)) to_gather_.insert(parameter.bucket);
}

void ShardedOptimizer::end_step() {
  if (!mirrored_.empty()) {
    replica_.communicator().gather(
        {.operation = "the end of the optimizer's step" + replica_.suffix, .site = replica_.site},
        {});
  }
  std::vector<PendingWork> gathers;
  for (WeightsBucket* bucket : weights_buckets_) {
    if (to_gather_.contains(bucket)) gathers.push_back(bucket->share_weights());
  }
  for (PendingWork& gather : gathers) gather.wait();
  for (WeightsBucket* bucket : weights_buckets_) bucket->hand_out_weights();
  marks_.clear();
  for (const Parameter& parameter : replica_.parameters) marks_.emplace_back(parameter.tensor);
}

}  // namespace lockstep::detail
