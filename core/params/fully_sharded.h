#pragma once

#include <lockstep/core/params/block_bucket.h>

namespace lockstep::detail {

/// `Sharding::full`, known as ZeRO-3 or FSDP. Each rank keeps a slice of every block's parameters.
/// A block is whole only while it runs, or while the block before it does. Parameters outside all
/// blocks are treated as by `ShardedOptimizer`.
///
/// Autograd's graph stays whole. Where a node would save a weight, it saves a reference, and
/// backward gathers the block again when it gets there.
class FullySharded final : public ShardedOptimizer,
                           public std::enable_shared_from_this<FullySharded> {
 public:
  /// Collective.
  FullySharded(Replica& replica, const nn::Weights& weights);

  Scope attach(BackwardDriver& driver) override;
  void end_backward(bool has_thrown) override;
  void check_writes() override;
  bool begin_step(const std::vector<double>& rates) override;
  Scope unshard(const std::function<bool(int64_t)>& fits) override;

 private:
  /// One outermost `nn::Block`.
  struct Unit {
    std::string name;
    nn::Block* block;
    std::vector<BlockBucket*> buckets = {};
    /// Those that no other block uses. The rest are sent at the end of backward.
    std::vector<BlockBucket*> own_buckets = {};
    /// The dtype in which the backward of its latest call needs fp32 weights.
    at::ScalarType backward_dtype = at::kFloat;
  };
  class Call;
  using Tensors = nn::Block::Tensors;

  void shard(BlockBucket& bucket, const nn::Weights& weights);
  Tensors forward(size_t unit, const std::function<Tensors()>& body);
  /// Runs the body of a block whose weights are shown, so that its graph does not hold them.
  Tensors record(size_t unit, const std::function<Tensors()>& body);
  void run(size_t unit, bool keep_writes, const std::function<void()>& work);
  void enter_backward(size_t unit, at::ScalarType dtype);
  void leave_backward();
  void gather(size_t unit, at::ScalarType dtype, const std::string& label);
  void keep_only(std::initializer_list<size_t> units);

  BackwardDriver* driver_ = nullptr;
  std::vector<Unit> units_;
  std::vector<BlockBucket*> block_buckets_;
  /// The buckets that may have a gathered buffer.
  std::vector<BlockBucket*> gathered_;
  /// The block that backward is in, and whether that backward accumulates gradients.
  std::optional<size_t> in_backward_;
  bool accumulates_ = false;
  std::vector<BlockBucket*> sending_;
};

}  // namespace lockstep::detail
