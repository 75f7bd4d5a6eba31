#include <ATen/OpMathType.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/ema.h>
#include <lockstep/core/params/replica.h>

namespace lockstep {
namespace {

using detail::shard_of;

// The average has at least 32 bits, since in 16 a step of 1 − decay would round to nothing.
at::Tensor start_of_average(const at::Tensor& tensor) {
  const at::Tensor values = shard_of(tensor).values;
  return values.to(at::toOpMathType(values.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace

Ema::Ema(const DistributedDataParallel& ddp, double decay)
    : replica_(ddp.replica()), decay_(decay) {
  if (!(decay >= 0 && decay <= 1)) throw std::invalid_argument("an EMA's decay goes from 0 to 1.");
  for (auto& [name, tensor] : nn::detail::without_ties(replica_->model.state_dict())) {
    if (tensor.layout() != at::kStrided) continue;
    entries_.push_back({std::move(name), tensor, start_of_average(tensor)});
  }
}

// A forward may have assigned another tensor to a buffer. If its shape is new, its average
// restarts.
void Ema::refresh_buffers() {
  const detail::NamedTensors named = replica_->model.buffers();
  const std::map<std::string_view, at::Tensor> buffers(named.begin(), named.end());
  for (Entry& entry : entries_) {
    if (!buffers.contains(entry.name)) continue;
    entry.tensor = buffers.at(entry.name);
    if (entry.tensor.sizes() != entry.average.sizes())
      entry.average = start_of_average(entry.tensor);
  }
}

void Ema::update() {
  const detail::PlainOperators plain;
  refresh_buffers();
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_dtype;
  for (const Entry& entry : entries_) {
    const at::Tensor average = detail::as_real(entry.average);
    auto& [averages, values] = by_dtype[average.scalar_type()];
    averages.push_back(average);
    values.push_back(detail::as_real(shard_of(entry.tensor).values).to(average.scalar_type()));
  }
  for (const auto& [dtype, lists] : by_dtype) {
    at::isFloatingType(dtype) ? at::_foreach_lerp_(lists.first, lists.second, 1 - decay_)
                              : at::_foreach_copy_(lists.first, lists.second);
  }
}

Scope Ema::swap_in() {
  const detail::PlainOperators plain;
  refresh_buffers();
  struct Original {
    at::Tensor tensor;
    at::Tensor place;
    at::Tensor values;
  };
  // All are copied before any is written, since two of them may share memory.
  std::vector<Original> originals;
  for (const Entry& entry : entries_) {
    const at::Tensor place = shard_of(entry.tensor).values;
    originals.push_back({entry.tensor, place, place.clone()});
  }
  for (size_t index = 0; index < entries_.size(); ++index)
    detail::TensorShard{originals[index].place}.copy_from(entries_[index].average);
  ++replica_->swapped_weights;
  return detail::defer([replica = replica_, originals = std::move(originals)] {
    --replica->swapped_weights;
    const detail::PlainOperators plain;
    // `shard_of` waits for a block that is being gathered, which after a failure never
    // arrives. The weights may still be saved then, so they are put back in any case.
    const bool failed = replica->communicator().over();
    for (const auto& [tensor, place, values] : originals) {
      const detail::TensorShard now{failed ? place : shard_of(tensor).values};
      if (now.values.sizes() == values.sizes()) now.copy_from(values);
    }
  });
}

void Ema::checkpoint(Archive& archive) {
  refresh_buffers();
  for (const Entry& entry : entries_) {
    archive.shard(entry.name, shard_of(entry.tensor).with(entry.average));
  }
}

}  // namespace lockstep
