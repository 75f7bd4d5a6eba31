#include <fmt/format.h>

#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/operators.h>
#include <lockstep/core/params/fully_sharded.h>

namespace lockstep::detail {

/// One call of a fully sharded block, which lives as long as its part of autograd's graph. It keeps
/// that graph from holding on to the block's weights, or to the casts that autocast made of them.
///
/// Under autocast, backward gathers the block in the 16-bit dtype. The few weights that the block
/// used without a cast, such as those of a norm, are then saved as copies.
class FullySharded::Call : public std::enable_shared_from_this<Call> {
 public:
  Call(FullySharded& layout, size_t unit)
      : layout_(layout.weak_from_this()),
        unit_(unit),
        name_(layout.units_[unit].name),
        buckets_(layout.units_[unit].buckets),
        compute_dtype_(autocast_dtype(layout.replica_.group.device().type())),
        expects_collectives_(layout.driver_->expect_collectives()) {}

  Tensors record(const std::function<Tensors()>& body) {
    const auto self = shared_from_this();
    const SavedTensorHooks outer = current_saved_tensor_hooks();
    const Scope hooks = use_saved_tensor_hooks(
        {.pack = [self, outer](const at::Tensor& tensor) { return self->save(tensor, outer.pack); },
         .hold = [self, outer](const at::Tensor& tensor) { return self->save(tensor, outer.hold); },
         .prepare_replay =
             [self, outer] {
               self->replays_ = true;
               return [self, around = outer.prepare_replay()](const std::function<void()>& work) {
                 around([&] { self->replay(work); });
               };
             }});
    const Scope casts = observe_casts();
    // Every rank enters the block here at the latest, even if its graph saved none of the weights.
    Tensors outputs = before_backward_of(body, [self] {
      if (self->entered_by_ != current_backward()) self->enter_backward();
    });
    layout()->units_[unit_].backward_dtype = backward_dtype();
    return outputs;
  }

 private:
  /// Where in a bucket a tensor's storage begins.
  struct Origin {
    BlockBucket* bucket;
    int64_t offset;
    /// The weight that was cast, if the tensor is a cast.
    std::optional<SavedVersion> cast_from;
  };

  at::ScalarType backward_dtype() const { return replays_ ? at::kFloat : compute_dtype_; }
  void enter_backward() {
    entered_by_ = current_backward();
    layout()->enter_backward(unit_, backward_dtype());
  }

  std::shared_ptr<FullySharded> layout() const {
    if (auto layout = layout_.lock(); layout && layout->driver_ != nullptr) return layout;
    throw std::invalid_argument(
        fmt::format("backward needs the sharded weights of block \"{}\", but their "
                    "DistributedDataParallel has ended. Keep it alive until backward is over.",
                    name_));
  }

  Scope observe_casts() {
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

  std::optional<Origin> origin_of(const at::Tensor& tensor) const {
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

  Unpack save(const at::Tensor& tensor, const SaveTensor& otherwise) {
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

  at::Tensor weights_for_backward(BlockBucket& bucket) {
    const auto owner = layout();
    const auto is_ready = [&] {
      const at::Tensor& buffer = bucket.gathered();
      return buffer.defined() &&
             (buffer.scalar_type() == bucket.dtype() || buffer.scalar_type() == compute_dtype_);
    };
    // The block itself may take a derivative, in the middle of its forward.
    if (!bucket.is_running() && (owner->in_backward_ != unit_ || !is_ready())) enter_backward();
    const at::Tensor& buffer = bucket.gathered();
    if (!buffer.is_cpu()) buffer.record_stream(current_stream(buffer.device()));
    return buffer;
  }

  void replay(const std::function<void()>& work) {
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

  std::weak_ptr<FullySharded> layout_;
  size_t unit_;
  std::string name_;
  std::vector<BlockBucket*> buckets_;
  /// It is kFloat without autocast.
  at::ScalarType compute_dtype_;
  /// Activation checkpointing will run the block again, which takes the weights in their own dtype.
  bool replays_ = false;
  /// The latest backward that has entered the block, so that a second output does not gather again.
  int entered_by_ = -1;
  Scope expects_collectives_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Origin>> casts_;
};

FullySharded::Tensors FullySharded::record(size_t unit, const std::function<Tensors()>& body) {
  return std::make_shared<Call>(*this, unit)->record(body);
}

}  // namespace lockstep::detail
