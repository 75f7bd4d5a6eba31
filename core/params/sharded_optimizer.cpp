#include "sharded_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

// The weights live in one flat buffer, so that one all-gather updates them in place.
class ShardedOptimizer::WeightsBucket final : public Bucket {
 public:
  WeightsBucket(Communicator& communicator, std::vector<ParameterState*> parameters)
      : Bucket(communicator, std::move(parameters), communicator.size()) {
    gradients_ = communicator.allocate(elements_, dtype_);
    weights_ = communicator.allocate(elements_, dtype_);
    own_weights_ = own_slice(weights_);
    mirrors_ = communicator.mirrors_of(own_weights_);
    for (const ParameterState* parameter : parameters_) {
      windows_.emplace_back(parameter->part_of(weights_));
    }
    collect_weights();
  }

  const at::Tensor& own_weights() const { return own_weights_; }
  const std::vector<at::Tensor>& mirrors() const { return mirrors_; }

  void take_back() override {
    gradients_.slice(0, 0, own_begin()).zero_();
    gradients_.slice(0, own_begin() + own_weights_.numel()).zero_();
  }

  // A parameter that has a storage to itself moves into the buffer, and its aliases follow. One
  // that is a view of other memory, as an LSTM's flattened weights are, is copied in and out at
  // each step.
  void collect_weights() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const ParameterState& parameter = *parameters_[index];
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

  PendingWork share_weights(Site site) {
    return communicator_.post({Collective::Kind::all_gather, own_weights_, weights_},
                              {.label = label(), .site = site});
  }

  void hand_out_weights() {
    for (size_t index = 0; index < parameters_.size(); ++index) {
      if (is_resident(index)) continue;
      const ParameterState& parameter = *parameters_[index];
      shard_of(parameter.tensor).copy_from(parameter.shaped(windows_[index].memory()));
    }
  }

 private:
  bool is_resident(size_t index) const {
    const ParameterState& parameter = *parameters_[index];
    return windows_[index].holds(parameter.tensor) && parameter.is_laid_out(parameter.tensor);
  }

  at::Tensor weights_;
  at::Tensor own_weights_;
  std::vector<at::Tensor> mirrors_;
  std::deque<BucketWindow> windows_;
};

std::unique_ptr<Bucket> ShardedOptimizer::make_bucket(std::vector<ParameterState*> parameters) {
  auto bucket = std::make_unique<WeightsBucket>(replica_.communicator(), std::move(parameters));
  with_weights_.push_back(bucket.get());
  return bucket;
}

// Each rank's slice overwrites the other ranks' copies of it. If the ranks had edited the weights
// differently, or had other rates, the result would be a mixture that no later comparison could
// find.
void ShardedOptimizer::begin_step(const std::vector<double>& rates) {
  std::vector<ParameterState*> sharded;
  bool edited = marks_.empty();
  for (ParameterState& parameter : replica_.parameters()) {
    edited = edited || marks_[parameter.index] != WriteMark(parameter.tensor);
    if (parameter.bucket != nullptr) sharded.push_back(&parameter);
  }
  if (edited) refuse_overlap(std::move(sharded));
  // Once the ranks have met, they may write to each other's buffers.
  for (WeightsBucket* bucket : with_weights_) bucket->collect_weights();
  const auto all = replica_.communicator().gather(
      {.operation = "the optimizer's step" + replica_.label_suffix(), .site = replica_.site()},
      wire::pack(edited, rates));
  std::vector<std::vector<double>> all_rates(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    bool edited_there = false;
    wire::unpack(all[rank], edited_there, all_rates[rank]);
    edited |= edited_there;
    if (all_rates[rank] == all_rates[0]) continue;
    replica_.communicator().throw_everywhere<std::runtime_error>(fmt::format(
        "the replicas have drifted apart: the learning rates are {} on rank {} but {} on rank 0. "
        "Give a scheduler the same metric on every rank, such as one from group.reduce.",
        all_rates[rank], rank, all_rates[0]));
  }
  if (edited) replica_.drift().compare(replica_.site());
  mirrored_.clear();
  to_gather_.clear();
}

at::Tensor ShardedOptimizer::own_weights(ParameterState& parameter) {
  return parameter.own_part_of(static_cast<WeightsBucket&>(*parameter.bucket).own_weights());
}

std::vector<at::Tensor> ShardedOptimizer::take_mirrors(ParameterState& parameter) {
  std::vector<at::Tensor> mirrors = static_cast<WeightsBucket&>(*parameter.bucket).mirrors();
  for (at::Tensor& mirror : mirrors) mirror = parameter.own_part_of(mirror);
  if (!mirrors.empty()) mirrored_.insert(&parameter);
  return mirrors;
}

void ShardedOptimizer::store(ParameterState& parameter, const at::Tensor& /*own_weights*/) {
  if (!mirrored_.contains(&parameter)) to_gather_.insert(parameter.bucket);
}

void ShardedOptimizer::end_step() {
  if (!mirrored_.empty()) {
    replica_.communicator().gather(
        {.operation = "the end of the optimizer's step" + replica_.label_suffix(),
         .site = replica_.site()},
        {});
  }
  std::vector<PendingWork> gathers;
  gathers.reserve(with_weights_.size());
  for (WeightsBucket* bucket : with_weights_) {
    if (to_gather_.contains(bucket)) gathers.push_back(bucket->share_weights(replica_.site()));
  }
  for (PendingWork& gather : gathers) gather.wait();
  for (WeightsBucket* bucket : with_weights_) bucket->hand_out_weights();
  marks_.clear();
  for (const ParameterState& parameter : replica_.parameters()) {
    marks_.emplace_back(parameter.tensor);
  }
}

TensorShard ShardedOptimizer::shard_of_state(const ParameterState& parameter,
                                             const at::Tensor& values) const {
  return parameter.shard(values);
}

}  // namespace lockstep::detail
