#pragma once

#include <lockstep/core/params/bucket.h>
#include <lockstep/core/params/buffer_pool.h>

namespace lockstep::detail {

/// A bucket of which each rank keeps only a slice, of the weights as well as of the gradients.
/// Between uses its parameters point to a storage that throws.
class BlockBucket final : public Bucket {
 public:
  BlockBucket(Communicator& communicator, std::vector<ParameterState*> parameters,
              std::shared_ptr<BufferPool> pool);
  ~BlockBucket() override;

  /// Leaves each parameter its shard, so that it can still be saved or attached again.
  void detach();

  at::ScalarType dtype() const { return dtype_; }
  bool is_trainable() const;
  at::Tensor own_weights(const ParameterState& parameter) const;
  /// Points the parameters at the storage that throws.
  void hide_parameters();
  /// The parameters that have been given a whole value, as by `set_data`, since they were hidden.
  std::vector<ParameterState*> assigned_parameters() const;
  /// Takes this rank's slice of those values, and hides the parameters again.
  void keep_assigned();

  /// Collective. Starts to gather the weights as `dtype`, unless that has been done already.
  void prefetch(at::ScalarType dtype, const CallInfo& info);
  /// Waits for them, and returns the whole buffer.
  const at::Tensor& gathered();
  /// Whether `tensor` is on that buffer.
  bool is_gathered(const at::Tensor& tensor) const;
  /// Replaces the buffer with a cast of it.
  void cast_gathered(at::ScalarType dtype);
  /// Lets go of the buffer. Its memory is freed once no tensor is on it.
  void release();
  /// Makes the tensors on earlier buffers throw, since the weights are about to change.
  void revoke_aliases();

  /// Points the parameters at the gathered buffer, for one run of a block. Calls may nest.
  void show_parameters();
  /// Ends that run. With `keep_writes`, what the block wrote to its weights is kept.
  void end_run(bool keep_writes);
  bool is_running() const { return runs_ > 0; }

  bool absorbs() const override { return true; }
  void absorb(const ParameterState& parameter, const at::Tensor& gradient) override;
  bool holds_gradients() const override;
  void drop_gradient(const ParameterState& parameter) override;
  void drop_gradients() override;
  at::Tensor own_gradient(const ParameterState& parameter) const override;
  TensorShard resting_weights(ParameterState& parameter) override;

 private:
  void receive(const at::Tensor& sum) override;

  std::shared_ptr<BufferPool> pool_;
  at::Tensor own_weights_;
  at::Tensor own_gradients_;
  /// One for each parameter.
  std::vector<at::Tensor> hidden_;
  std::vector<WriteMark> marks_when_shown_;
  int runs_ = 0;

  at::Tensor gathered_;
  std::optional<PendingWork> gathering_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> released_;
};

}  // namespace lockstep::detail
