#pragma once

#include <lockstep/core/params/fully_sharded.h>

namespace lockstep::detail {

/// One call of a fully sharded block, which lives as long as its part of autograd's graph. It keeps
/// that graph from holding on to the block's weights, or to the casts that autocast made of them.
///
/// Under autocast, backward gathers the block in the 16-bit dtype. The few weights that the block
/// used without a cast, such as those of a norm, are then saved as copies.
class FullySharded::Call : public std::enable_shared_from_this<Call> {
 public:
  /// Runs the block's body, whose weights must be shown.
  static at::Tensor record(FullySharded& layout, size_t unit, const nn::Block::Tensors& inputs,
                           const nn::Block::Body& body);

  Call(FullySharded& layout, size_t unit);

 private:
  /// Where in a bucket a tensor's storage begins.
  struct Origin {
    BlockBucket* bucket;
    int64_t offset;
    /// The weight that was cast, if the tensor is a cast.
    std::optional<SavedVersion> cast_from;
  };

  std::shared_ptr<FullySharded> layout() const;
  Scope observe_casts();
  std::optional<Origin> origin_of(const at::Tensor& tensor) const;
  Unpack save(const at::Tensor& tensor, const SaveTensor& otherwise);
  at::Tensor weights_for_backward(BlockBucket& bucket);
  void enter_backward();
  void replay(const std::function<void()>& work);

  std::weak_ptr<FullySharded> layout_;
  size_t unit_;
  std::string name_;
  std::vector<BlockBucket*> buckets_;
  /// kFloat without autocast.
  at::ScalarType compute_dtype_ = at::kFloat;
  /// Activation checkpointing will run the block again, which takes the weights in their own dtype.
  bool replays_ = false;
  Scope expects_collectives_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Origin>> casts_;
};

}  // namespace lockstep::detail
