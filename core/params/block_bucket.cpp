#include "block_bucket.h"

#include <fmt/format.h>

#include <lockstep/core/tensors/across_ranks.h>

namespace lockstep::detail {

at::Tensor BufferPool::empty(int64_t elements, at::TensorOptions options) {
  if (!options.device().is_cpu() || elements == 0) return at::empty({elements}, options);
  const auto bytes = static_cast<int64_t>(elements * options.dtype().itemsize());
  const auto is_free = [](const at::Tensor& memory) { return memory.use_count() == 1; };
  auto found = std::ranges::find_if(memories_, [&](const at::Tensor& memory) {
    return is_free(memory) && memory.numel() >= bytes;
  });
  if (found == memories_.end()) {
    // One that is too small makes way, so the pool never has more than were in use at once.
    found = std::ranges::find_if(memories_, is_free);
    if (found == memories_.end()) found = memories_.emplace(found);
    *found = at::empty({bytes}, at::kByte);
  }
  return at::from_blob(found->data_ptr(), {elements}, [memory = *found](void*) {}, options);
}

/// The bucket takes each gradient out of `.grad` as it arrives. It leaves after every backward,
/// even under `no_sync`, and this rank adds up its slices of the sums.
class BlockBucket::BlockGradient final : public ShardedGradient {
 public:
  BlockGradient(Parameter& parameter, BlockBucket& bucket)
      : ShardedGradient(parameter), bucket_(bucket) {}

  bool is_late() const override { return is_pending() && bucket_.gradients_.defined(); }
  void send() override {}

  void after_accumulate() override {
    refuse_graph();
    if (grad().defined()) {
      if (!bucket_.gradients_.defined()) bucket_.gradients_ = bucket_.outgoing();
      parameter_.shaped(parameter_.part_of(bucket_.gradients_)).add_(grad().detach());
      apply(Event::accumulate);
    }
    if (is_pending()) hide();
  }

  // The slice has other ranks' gradients too, which this rank's `zero_grad` has to drop.
  void pause() override {
    const bool has_any =
        bucket_.gradients_.defined() || bucket_.own_gradients_.defined() || bucket_.in_flight();
    if (has_any && parameter_.tensor.requires_grad()) hide();
    if (!is_pending()) ShardedGradient::pause();
  }

 private:
  void forget_values() override {
    ShardedGradient::forget_values();
    bucket_.wait();
    if (bucket_.gradients_.defined()) parameter_.part_of(bucket_.gradients_).zero_();
    if (bucket_.own_gradients_.defined()) bucket_.own_gradient(parameter_).zero_();
  }

  BlockBucket& bucket_;
};

BlockBucket::BlockBucket(std::vector<Parameter*> parameters, int ranks,
                         std::shared_ptr<BufferPool> pool)
    : Bucket(std::move(parameters), ranks), pool_(std::move(pool)) {
  own_weights_ = at::zeros({elements_ / ranks}, at::dtype(dtype_).device(communicator_.device()));
  for (Parameter* parameter : parameters_) {
    parameter->gradient = std::make_unique<BlockGradient>(*parameter, *this);
    hidden_.push_back(parameter->unavailable(fmt::format(
        "parameter \"{}\" is fully sharded, so it can be used only inside its block, which for a "
        "wrapped layer means a call as an AsBlock<Layer>. Read it with "
        "lockstep::whole_parameter, write it with set_data or lockstep::nn::fill, and save it with "
        "lockstep::save_weights or lockstep::Checkpoints.",
        parameter->name)));
  }
}

BlockBucket::~BlockBucket() { detach(); }

void BlockBucket::detach() {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = *parameters_[index];
    if (!same_storage(parameter.tensor, hidden_[index])) continue;
    parameter.tensor.set_data(parameter.on(storage_for_detached(
        parameter.shard(parameter.own_part_of(own_weights_)), hidden_[index].nbytes(),
        fmt::format("parameter \"{}\" is still sharded, but its DistributedDataParallel has ended. "
                    "Keep that alive, attach a new one, or use lockstep::save_weights.",
                    parameter.name))));
  }
}

bool BlockBucket::is_trainable() const {
  return std::ranges::any_of(parameters_, [](auto* each) { return each->tensor.requires_grad(); });
}

void BlockBucket::hide_parameters() {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index]->tensor.set_data(hidden_[index]);
  }
}

void BlockBucket::keep_assigned() {
  std::vector<Parameter*> assigned;
  for (size_t index = 0; index < parameters_.size() && !is_running(); ++index) {
    const at::Tensor& tensor = parameters_[index]->tensor;
    if (!same_storage(tensor, hidden_[index]) && !is_gathered(tensor))
      assigned.push_back(parameters_[index]);
  }
  if (assigned.empty()) return;
  refuse_overlap(replica_.select());
  release();
  for (Parameter* parameter : assigned) {
    parameter->check_unchanged();
    const at::Tensor whole = parameter->tensor.variable_data();
    parameter->shard(parameter->own_part_of(own_weights_)).copy_from(whole);
    // Only this checksum can still show that the ranks assigned different values.
    parameter->assigned_checksum = checksums({whole})[0];
    parameter->tensor.unsafeGetTensorImpl()->bump_version();
  }
  hide_parameters();
}

TensorShard BlockBucket::resting_weights(Parameter& parameter) {
  // The caller may write to the shard, which would outdate a buffer that was gathered ahead.
  release();
  keep_assigned();
  return parameter.shard(parameter.own_part_of(own_weights_));
}

void BlockBucket::prefetch(at::ScalarType dtype, const CallInfo& info) {
  if (is_running() || (gathered_.defined() && gathered_.scalar_type() == dtype)) return;
  release();
  // Each gather gets a new storage, so a tensor that outlives the block never sees other values.
  gathered_ = pool_->empty(elements_, own_weights_.options().dtype(dtype));
  const at::Tensor own = dtype == dtype_ ? own_weights_ : own_slice(gathered_).copy_(own_weights_);
  gathering_ = communicator_.post({Collective::Kind::all_gather, own, gathered_}, info);
  gathering_->start();
}

const at::Tensor& BlockBucket::gathered() {
  if (auto work = std::exchange(gathering_, {})) work->wait();
  return gathered_;
}

bool BlockBucket::is_gathered(const at::Tensor& tensor) const {
  return same_storage(tensor, gathered_);
}

void BlockBucket::cast_gathered(at::ScalarType dtype) {
  if (gathered().defined() && !is_running()) gathered_ = gathered_.to(dtype);
}

void BlockBucket::release() {
  if (!gathered().defined() || is_running()) return;
  std::erase_if(released_, [](const auto& storage) { return storage.expired(); });
  released_.push_back(std::exchange(gathered_, {}).storage().getWeakStorageImpl());
}

void BlockBucket::revoke_aliases() {
  for (const auto& weak : std::exchange(released_, {})) {
    auto storage = weak.lock();
    if (!storage) continue;
    revoke(c10::Storage(std::move(storage)),
           fmt::format("this tensor is a view of a fully sharded weight in {}, from before the "
                       "last step. Clone it inside the block, or use lockstep::whole_parameter.",
                       label()));
  }
}

void BlockBucket::show_parameters() {
  if (runs_++ > 0) return;
  marks_when_shown_.clear();
  for (const Parameter* parameter : parameters_) {
    parameter->tensor.set_data(parameter->shaped(parameter->part_of(gathered())));
    marks_when_shown_.emplace_back(parameter->tensor);
  }
}

void BlockBucket::end_run(bool keep_writes) {
  if (--runs_ > 0) return;
  for (size_t index = 0; keep_writes && index < parameters_.size(); ++index) {
    const Parameter& parameter = *parameters_[index];
    if (marks_when_shown_[index] == WriteMark(parameter.tensor)) continue;
    const at::Tensor whole = parameter.shaped(parameter.part_of(gathered_));
    if (!whole.is_set_to(parameter.tensor)) whole.copy_(parameter.tensor.clone());
  }
  // A write through `.data()` leaves no mark, so the slice is copied back in any case, and the
  // ranks compare what they had.
  if (keep_writes) own_weights_.copy_(own_slice(gathered_));
  if (keep_writes && communicator_.size() > 1) {
    auto& [runs, total] = sum_of_runs_;
    total = runs++ > 0 ? total + sum_of_bits(gathered_) : sum_of_bits(gathered_);
  }
  hide_parameters();
}

at::Tensor BlockBucket::outgoing() {
  if (gradients_.defined()) return std::exchange(gradients_, {});
  return pool_->empty(elements_, own_weights_.options()).zero_();
}

void BlockBucket::sum_late(const std::vector<Parameter*>& /*late*/, const Post& post) {
  send(post);
  wait();
}

void BlockBucket::receive(const at::Tensor& sum) {
  if (own_gradients_.defined()) {
    own_gradients_.add_(sum);
  } else {
    own_gradients_ = sum.to(dtype_, /*non_blocking=*/false, /*copy=*/true);
  }
}

void BlockBucket::drop_gradients() {
  wait();
  gradients_.reset();
  own_gradients_.reset();
}

at::Tensor BlockBucket::own_gradient(const Parameter& parameter) const {
  if (own_gradients_.defined()) return parameter.own_part_of(own_gradients_);
  return at::zeros_like(parameter.own_part_of(own_weights_));
}

}  // namespace lockstep::detail
