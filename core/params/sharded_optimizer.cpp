#include "sharded_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/tensors/across_ranks.h>

namespace lockstep::detail {

std::string ShardedGradient::why_hidden() const {
  return fmt::format(
      "the gradient of \"{}\" is sharded, so .grad cannot be used. Step with lockstep's AdamW or "
      "SGD, clip with its clip_norm and zero with its own zero_grad, or train without sharding.",
      parameter_.name);
}

bool ShardedGradient::is_used() const {
  return is_pending() || (state() == GradientState::zero && parameter_.bucket != nullptr);
}

void ShardedGradient::notice_assignment() {
  if (!grad().defined() || !parameter_.tensor.requires_grad()) return;
  // Zeros are what `zero_grad(false)` makes of a gradient from before the model was attached.
  if (!is_all_zeros(grad())) refuse_write();
  apply(Event::zero);
  hide();
}

void ShardedGradient::forget_values() {
  grad().reset();
  total_.reset();
  hide_zeros();
}

void ShardedGradient::hide_zeros() {
  if (state() == GradientState::zero) hide();
}

// A step divides and clips the gradient where it lies, so it cannot be used again.
void ShardedGradient::refuse_if_applied() const {
  if (state() != GradientState::applied) return;
  throw std::invalid_argument(
      fmt::format("a step has used up the sharded gradient of \"{}\". Call zero_grad() after each "
                  "step, or train without sharding.",
                  parameter_.name));
}

bool ShardedGradient::begin(const Start& /*start*/) {
  if (parameter_.tensor.requires_grad()) refuse_if_applied();
  if (state() == GradientState::reduced) {
    if (!total_.defined()) total_ = parameter_.bucket->own_gradient(parameter_).clone();
    apply(Event::clear);
  }
  if (!is_pending()) began_as_zeros_ = state() == GradientState::zero;
  return total_.defined();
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

void ShardedGradient::pause() {
  Gradient::pause();
  if (!is_pending() && (total_.defined() || state() == GradientState::zero)) hide();
}

void ShardedGradient::publish(bool used, double divisor) {
  show();
  hidden_values_.reset();
  if (is_pending()) grad().reset();
  if (window_ && window_->in_use()) {
    window_->revoke(fmt::format(
        "this tensor was the gradient of \"{}\" under no_sync, which has been sharded since. Clone "
        "it before the synchronised backward, or train without sharding.",
        parameter_.name));
  }
  if (total_.defined()) {
    total_.mul_(divisor / divisor_);
    if (used) total_.add_(parameter_.bucket->own_gradient(parameter_));
  }
  divisor_ = divisor;
  if (used || total_.defined()) {
    apply(Event::reduce);
  } else if (is_pending()) {
    apply(began_as_zeros_ ? Event::zero : Event::clear);
  }
  if (state() != GradientState::none) hide();
}

ReducedGradient ShardedGradient::reduced() const {
  // `notice_assignment` has passed over a frozen parameter.
  if (grad().defined() && !is_hidden() && !is_all_zeros(grad())) refuse_write();
  refuse_if_applied();
  const bool is_sum = state() == GradientState::reduced;
  if (!is_sum && !is_used()) return {};
  const at::Tensor own = total_.defined() ? total_ : parameter_.bucket->own_gradient(parameter_);
  const at::Tensor values = is_sum ? own : at::zeros_like(own);
  return {values, values, is_sum};
}

void ShardedGradient::step() {
  total_.reset();
  if (state() == GradientState::reduced) apply(Event::step);
}

void ShardedGradient::zero(bool set_to_none) {
  show();
  hidden_values_.reset();
  total_.reset();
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
      const Parameter& parameter = *parameters_[index];
      if (is_resident(index)) {
        windows_[index].watch();
      } else {
        shard_of(parameter.tensor).copy_from(parameter.shaped(windows_[index].memory()));
      }
    }
  }

  /// Whether the user may have written to a weight since `hand_out_weights`, even through
  /// `.data()`.
  bool maybe_written() const {
    return std::ranges::any_of(std::views::iota(size_t{0}, windows_.size()), [&](size_t index) {
      return parameters_[index]->elements() > 0 &&
             (!is_resident(index) || windows_[index].maybe_written());
    });
  }
  const at::Tensor& weights() const { return weights_; }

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
  std::string written;
  for (WeightsBucket* bucket : weights_buckets_) {
    written += static_cast<char>(bucket->maybe_written());
    bucket->collect_weights();
  }
  const auto all = replica_.communicator().gather(
      {.operation = "the optimizer's step" + replica_.suffix, .site = replica_.site},
      wire::pack(edited, rates, written));
  const auto first_rates = std::get<1>(wire::read<bool, std::vector<double>>(all[0]));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto [edited_there, its_rates, written_there] =
        wire::read<bool, std::vector<double>, std::string>(all[rank]);
    edited |= edited_there;
    std::ranges::transform(written, written_there, written.begin(), std::bit_or<char>());
    if (its_rates == first_rates) continue;
    replica_.communicator().throw_everywhere<std::runtime_error>(fmt::format(
        "the replicas have drifted apart: the learning rates are {} on rank {} but {} on rank 0. "
        "Give a scheduler the same metric on every rank, such as one from group.reduce.",
        its_rates, rank, first_rates));
  }
  // The observers compare the weights after an edit that has left a mark.
  std::vector<std::pair<const Bucket*, at::Tensor>> sums;
  for (size_t index = 0; index < written.size() && !edited && all.size() > 1; ++index) {
    const WeightsBucket* const bucket = weights_buckets_[index];
    if (written[index] != 0) sums.emplace_back(bucket, sum_of_bits(bucket->weights()));
  }
  expect_same_weights(sums);
  if (!sums.empty()) replica_.late_checks.review(replica_.site);
  mirrored_.clear();
  to_gather_.clear();
  return edited;
}

void ShardedOptimizer::expect_same_weights(
    const std::vector<std::pair<const Bucket*, at::Tensor>>& sums, std::string_view occasion) {
  const std::string key = fmt::format("weights {}{}", comparisons_++, occasion);
  if (sums.empty()) return;
  std::vector<std::string> labels;
  std::vector<at::Tensor> values;
  for (const auto& [bucket, sum] : sums) {
    labels.push_back(bucket->label());
    values.push_back(sum);
  }
  const auto judge =
      [labels](const std::vector<at::Tensor>& by_rank) -> std::optional<std::string> {
    for (size_t rank = 1; rank < by_rank.size(); ++rank) {
      if (by_rank[rank].equal(by_rank[0])) continue;
      const auto first = by_rank[rank].ne(by_rank[0]).nonzero()[0].item<int64_t>();
      return fmt::format(
          "the replicas have drifted apart: a sharded weight in {} was edited differently on rank "
          "{} than on rank 0. Make the same edit on every rank. If it depends on the batch, take "
          "all ranks' rows with gather_with_gradient.",
          labels[first], rank);
    }
    return {};
  };
  replica_.late_checks.add(key, at::stack(values), judge);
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
