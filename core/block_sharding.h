#pragma once

#include <lockstep/core/bucket.h>
#include <lockstep/nn/block.h>

namespace lockstep::detail {

/// Full sharding. Each rank keeps a slice of every block's parameters, and a block is whole only
/// while it, or the block before it, runs. Parameters outside all blocks stay whole.
class BlockSharding {
 public:
  /// Collective. Adds the blocks' buckets to `buckets`, with values from `weights` or from rank 0.
  BlockSharding(Reducer& reducer, std::deque<Bucket>& buckets, const nn::Weights& weights,
                Site site);

  /// Puts itself around the blocks, for as long as the result lives.
  Scope wrap();

  /// Collective. Sends the gradients of the block that backward was in, and frees all.
  void end_backward();
  void release_all();

 private:
  struct Unit {
    std::string name;
    nn::Block* block;
    std::vector<Bucket*> buckets;
    /// Those that no other block uses. The rest get their gradients at the end of backward.
    std::vector<Bucket*> own_buckets;
  };

  void shard(Bucket& bucket, const nn::Weights& weights);
  at::Tensor forward(size_t unit, const nn::Block::Tensors& inputs, const nn::Block::Body& body);
  void backward(size_t unit);
  void enter(size_t unit, size_t next, const char* direction);
  void leave_backward();
  void gather(Bucket& bucket, const std::string& label);
  void release(Bucket& bucket);
  void keep_only(std::initializer_list<size_t> units);

  Reducer& reducer_;
  Communicator& communicator_;
  Site site_;
  std::vector<Unit> units_;
  /// The buckets whose weights have storage, and the gather that fills it until that is over.
  std::map<Bucket*, std::optional<PendingWork>> gathered_;
  std::optional<size_t> in_backward_;
  std::vector<Bucket*> sending_;
};

/// Gives values and a device to the tensors that every rank holds whole.
void fill_replicated(torch::nn::Module& model, const std::deque<Slot>& slots,
                     const nn::Weights& weights, c10::Device device);

}  // namespace lockstep::detail
