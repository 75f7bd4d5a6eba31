#include "block_bucket.h"

#include <fmt/format.h>

#include <lockstep/core/diagnose/checksums.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

BlockBucket::BlockBucket(Communicator& communicator, std::vector<ParameterState*> parameters,
                         std::shared_ptr<BufferPool> pool)
    : Bucket(communicator, std::move(parameters), communicator.size()),
      pool_(std::move(pool)),
      own_weights_(at::zeros({elements_ / communicator.size()},
                             at::dtype(dtype_).device(communicator.device()))) {
  for (const ParameterState* parameter : parameters_) {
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
    const ParameterState& parameter = *parameters_[index];
    if (!same_storage(parameter.tensor, hidden_[index])) continue;
    parameter.tensor.set_data(parameter.on(storage_for_detached(
        parameter.shard(own_weights(parameter)), hidden_[index].nbytes(),
        fmt::format("parameter \"{}\" is still sharded, but its DistributedDataParallel has ended. "
                    "Keep that alive, attach a new one, or use lockstep::save_weights.",
                    parameter.name))));
  }
}

bool BlockBucket::is_trainable() const {
  return std::ranges::any_of(parameters_, [](auto* each) { return each->tensor.requires_grad(); });
}

at::Tensor BlockBucket::own_weights(const ParameterState& parameter) const {
  return parameter.own_part_of(own_weights_);
}

void BlockBucket::hide_parameters() {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index]->tensor.set_data(hidden_[index]);
  }
}

std::vector<ParameterState*> BlockBucket::assigned_parameters() const {
  std::vector<ParameterState*> assigned;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& tensor = parameters_[index]->tensor;
    if (!same_storage(tensor, hidden_[index]) && !is_gathered(tensor)) {
      assigned.push_back(parameters_[index]);
    }
  }
  return assigned;
}

void BlockBucket::keep_assigned() {
  const std::vector<ParameterState*> assigned = assigned_parameters();
  if (assigned.empty() || is_running()) return;
  std::vector<ParameterState*> all;
  for (ParameterState& parameter : assigned.front()->replica.parameters())
    all.push_back(&parameter);
  refuse_overlap(std::move(all));
  release();
  for (ParameterState* parameter : assigned) {
    parameter->check_unchanged();
    const at::Tensor whole = parameter->tensor.variable_data();
    parameter->shard(own_weights(*parameter)).copy_from(whole);
    // Only this checksum can still show that the ranks assigned different values.
    parameter->assigned = checksums({whole})[0];
    parameter->tensor.unsafeGetTensorImpl()->bump_version();
  }
  hide_parameters();
}

TensorShard BlockBucket::resting_weights(ParameterState& parameter) {
  // The caller may write to the shard, which would outdate a buffer that was gathered ahead.
  release();
  keep_assigned();
  return parameter.shard(own_weights(parameter));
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
  for (const ParameterState* parameter : parameters_) {
    parameter->tensor.set_data(parameter->shaped(parameter->part_of(gathered())));
    marks_when_shown_.emplace_back(parameter->tensor);
  }
}

void BlockBucket::end_run(bool keep_writes) {
  if (--runs_ > 0) return;
  for (size_t index = 0; keep_writes && index < parameters_.size(); ++index) {
    ParameterState& parameter = *parameters_[index];
    if (marks_when_shown_[index] == WriteMark(parameter.tensor)) continue;
    const at::Tensor whole = parameter.shaped(parameter.part_of(gathered_));
    if (!whole.is_set_to(parameter.tensor)) whole.copy_(parameter.tensor.clone());
    parameter.assigned = checksums({whole})[0];
  }
  // A write through `.data()` leaves no mark, so the slice is copied back in any case.
  if (keep_writes) own_weights_.copy_(own_slice(gathered_));
  hide_parameters();
}

void BlockBucket::absorb(const ParameterState& parameter, const at::Tensor& gradient) {
  if (!gradients_.defined()) gradients_ = pool_->empty(elements_, own_weights_.options()).zero_();
  parameter.shaped(parameter.part_of(gradients_)).add_(gradient.detach());
}

void BlockBucket::receive(const at::Tensor& sum) {
  if (own_gradients_.defined()) {
    own_gradients_.add_(sum);
  } else {
    own_gradients_ = sum.to(dtype_, /*non_blocking=*/false, /*copy=*/true);
  }
}

bool BlockBucket::holds_gradients() const {
  return gradients_.defined() || own_gradients_.defined() || in_flight();
}

void BlockBucket::drop_gradient(const ParameterState& parameter) {
  wait();
  if (gradients_.defined()) parameter.part_of(gradients_).zero_();
  if (own_gradients_.defined()) own_gradient(parameter).zero_();
}

void BlockBucket::drop_gradients() {
  wait();
  gradients_.reset();
  own_gradients_.reset();
}

at::Tensor BlockBucket::own_gradient(const ParameterState& parameter) const {
  if (own_gradients_.defined()) return parameter.own_part_of(own_gradients_);
  return at::zeros_like(own_weights(parameter));
}

}  // namespace lockstep::detail
