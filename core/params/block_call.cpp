#include "block_call.h"

#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/backward/operators.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

FullySharded::Call::Call(FullySharded& layout, size_t unit)
    : layout_(layout.weak_from_this()),
      unit_(unit),
      name_(layout.units_[unit].name),
      buckets_(layout.units_[unit].buckets),
      expects_collectives_(layout.driver_->expect_collectives()) {
  const c10::DeviceType type = layout.replica_.group().device().type();
  if (at::autocast::is_autocast_enabled(type)) {
    compute_dtype_ = at::autocast::get_autocast_dtype(type);
  }
}

at::Tensor FullySharded::Call::record(FullySharded& layout, size_t unit,
                                      const nn::Block::Tensors& inputs,
                                      const nn::Block::Body& body) {
  const auto call = std::make_shared<Call>(layout, unit);
  const SavedTensorHooks outer = current_saved_tensor_hooks();
  const Scope hooks = use_saved_tensor_hooks(
      {.pack = [call, outer](const at::Tensor& tensor) { return call->save(tensor, outer.pack); },
       .hold = [call, outer](const at::Tensor& tensor) { return call->save(tensor, outer.hold); },
       .prepare_replay =
           [call, outer] {
             call->replays_ = true;
             return [call, around = outer.prepare_replay()](const std::function<void()>& work) {
               around([&] { call->replay(work); });
             };
           }});
  const Scope casts = call->observe_casts();
  const uint64_t first_node = next_node_number();
  const at::Tensor output = body(inputs);
  layout.units_[unit].backward_dtype = call->replays_ ? at::kFloat : call->compute_dtype_;
  // Every rank enters the block here at the latest, even if its graph saved none of the weights.
  return before_backward_of(output, first_node, [call] { call->enter_backward(); });
}

std::shared_ptr<FullySharded> FullySharded::Call::layout() const {
  if (auto layout = layout_.lock(); layout && layout->driver_ != nullptr) return layout;
  throw std::invalid_argument(
      fmt::format("backward needs the sharded weights of block \"{}\", but their "
                  "DistributedDataParallel has ended. Keep it alive until backward is over.",
                  name_));
}

Scope FullySharded::Call::observe_casts() {
  if (compute_dtype_ == at::kFloat) return nullptr;
  return detail::observe_casts([this](const at::Tensor& from, const at::Tensor& to) {
    const auto origin = origin_of(from);
    if (!origin || origin->cast_from || from.scalar_type() != at::kFloat ||
        to.scalar_type() != compute_dtype_ || to.device() != from.device() ||
        to.strides() != from.strides()) {
      return;
    }
    std::erase_if(casts_, [](const auto& cast) { return cast.first.expired(); });
    casts_.emplace_back(to.storage().getWeakStorageImpl(),
                        Origin{origin->bucket, from.storage_offset(), SavedVersion(from)});
  });
}

std::optional<FullySharded::Call::Origin> FullySharded::Call::origin_of(
    const at::Tensor& tensor) const {
  if (!tensor.has_storage()) return {};
  for (BlockBucket* bucket : buckets_) {
    if (bucket->is_gathered(tensor)) return Origin{bucket, 0};
  }
  for (const auto& [storage, origin] : casts_) {
    // A cast that was edited in place is no longer a copy of the weight.
    if (storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl() &&
        tensor._version() == 0 && tensor.scalar_type() == compute_dtype_) {
      return origin;
    }
  }
  return {};
}

Unpack FullySharded::Call::save(const at::Tensor& tensor, const SaveTensor& otherwise) {
  const auto origin = origin_of(tensor);
  if (!origin) return otherwise(tensor);
  const SavedVersion version = origin->cast_from.value_or(SavedVersion(tensor));
  const bool lost_in_cast =
      !origin->cast_from && origin->bucket->dtype() == at::kFloat && compute_dtype_ != at::kFloat;
  if (lost_in_cast || tensor.is_conj() || tensor.is_neg()) {
    return [version, copy = collapse_like(tensor, tensor).clone().expand_as(tensor)] {
      version.check();
      return copy;
    };
  }
  return [self = shared_from_this(), version, bucket = origin->bucket,
          is_cast = origin->cast_from.has_value(), dtype = tensor.scalar_type(),
          sizes = tensor.sizes().vec(), strides = tensor.strides().vec(),
          offset = origin->offset + tensor.storage_offset()] {
    version.check();
    const at::Tensor buffer = self->weights_for_backward(*bucket);
    const PlainOperators plain;
    if (!is_cast) return tensor_on(buffer.storage(), dtype, sizes, strides, offset);
    return tensor_on(buffer.storage(), buffer.scalar_type(), sizes, strides, offset).to(dtype);
  };
}

void FullySharded::Call::enter_backward() {
  layout()->enter_backward(unit_, replays_ ? at::kFloat : compute_dtype_);
}

at::Tensor FullySharded::Call::weights_for_backward(BlockBucket& bucket) {
  const auto owner = layout();
  const auto is_ready = [&] {
    const at::Tensor& buffer = bucket.gathered();
    return buffer.defined() &&
           (buffer.scalar_type() == bucket.dtype() || buffer.scalar_type() == compute_dtype_);
  };
  // The block itself may take a derivative, in the middle of its forward.
  if (!bucket.is_running() && (owner->in_backward_ != unit_ || !is_ready())) enter_backward();
  const at::Tensor& buffer = bucket.gathered();
  if (!buffer.is_cpu()) {
    buffer.record_stream(
        c10::impl::VirtualGuardImpl(buffer.device().type()).getStream(buffer.device()));
  }
  return buffer;
}

void FullySharded::Call::replay(const std::function<void()>& work) {
  const auto owner = layout();
  if (std::ranges::none_of(buckets_, &BlockBucket::is_running)) enter_backward();
  owner->run(unit_, /*keep_writes=*/false, [&] {
    const Scope casts = observe_casts();
    work();
  });
  // If that was the whole block, the rest of its backward needs only the smaller dtype. Casting
  // takes half as much memory again for a moment, which pays only if gradients are about to come.
  if (!owner->units_[unit_].block->wrappers().recomputation) return;
  const PlainOperators plain;
  for (BlockBucket* bucket : buckets_) {
    if (bucket->dtype() == at::kFloat && bucket->is_trainable())
      bucket->cast_gathered(compute_dtype_);
  }
}

}  // namespace lockstep::detail
