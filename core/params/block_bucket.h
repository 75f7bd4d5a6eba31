#pragma once

#include <lockstep/core/params/sharded_optimizer.h>

namespace lockstep::detail {

/// Memory for the whole weights and gradients of sharded blocks, which come and go at every block.
/// On the CPU that would fragment the heap, so their memory is reused. A GPU's allocator does that
/// by itself.
class BufferPool {
 public:
  /// Like `at::empty`. The result has a storage of its own, whose memory is reused once that ends.
  at::Tensor empty(int64_t elements, at::TensorOptions options);

 private:
  std::vector<at::Tensor> memories_;
};

/// A bucket of which each rank keeps only a slice, of the weights as well as of the gradients.
/// Between uses its parameters point to a storage that throws.
class BlockBucket final : public Bucket {
 public:
  BlockBucket(std::vector<Parameter*> parameters, int ranks, std::shared_ptr<BufferPool> pool);
  ~BlockBucket() override;

  /// Leaves each parameter its shard, so that it can still be saved or attached again.
  void detach();

  at::ScalarType dtype() const { return dtype_; }
  bool is_trainable() const;
  /// Points the parameters at the storage that throws.
  void hide_parameters();
  /// Takes this rank's slice of each parameter that has been given a whole value, as by `set_data`,
  /// and hides the parameters again.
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
  /// How many such runs have ended since the last call, and the total of the `sum_of_bits` that the
  /// weights had after each.
  std::pair<int64_t, at::Tensor> take_sum_of_runs() { return std::exchange(sum_of_runs_, {}); }

  void sum_late(const std::vector<Parameter*>& late, const Post& post) override;
  void drop_gradients() override;
  at::Tensor own_gradient(const Parameter& parameter) const override;
  TensorShard resting_weights(Parameter& parameter) override;

 private:
  class BlockGradient;

  at::Tensor outgoing() override;
  void receive(const at::Tensor& sum) override;

  std::shared_ptr<BufferPool> pool_;
  /// This rank's slice of the sum, over all the backwards of an accumulation.
  at::Tensor own_gradients_;
  /// These two have one element for each parameter.
  std::vector<at::Tensor> hidden_;
  std::vector<WriteMark> marks_when_shown_;
  int runs_ = 0;
  std::pair<int64_t, at::Tensor> sum_of_runs_;

  at::Tensor gathered_;
  std::optional<PendingWork> gathering_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> released_;
};

}  // namespace lockstep::detail
