// Activation checkpointing and full sharding compute the same with and without their savings, so
// these tests look at the memory itself.
#include <lockstep/core/autograd/operators.h>

#include "support/twins.h"

namespace lockstep::test {
namespace {

/// Follows some tensors' memory without keeping it alive.
class Storages {
 public:
  void add(const Tensor& tensor) { all_.push_back(tensor.storage().getWeakStorageImpl()); }
  int64_t added() const { return std::ssize(all_); }
  int64_t alive() const {
    return std::ranges::count_if(all_, [](const auto& each) { return !each.expired(); });
  }

 private:
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> all_;
};

struct Seen {
  Storages activations;
  Storages weights;
  int64_t most_activations = 0;
  int64_t most_weights = 0;
};

struct WatchedBlock : torch::nn::Module, nn::Block {
  explicit WatchedBlock(Seen& seen) : seen(seen) {}

  Tensor forward(const Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      const Tensor hidden = up(in[0]).tanh();
      seen.activations.add(hidden);
      seen.weights.add(up->weight);
      seen.most_activations = std::max(seen.most_activations, seen.activations.alive());
      seen.most_weights = std::max(seen.most_weights, seen.weights.alive());
      return down(hidden);
    });
  }

  Seen& seen;
  nn::Linear up = register_module("up", nn::Linear(8, 8));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(8, 8));
};

class Freeing : public ::testing::Test {
 protected:
  static constexpr int64_t kBlocks = 8;

  Freeing() {
    for (int block = 0; block < kBlocks; ++block) {
      model_->push_back(std::make_shared<WatchedBlock>(seen_));
    }
    model_->to(group().device());
  }

  Tensor loss() { return model_->forward(numbers({4, 8}, rank())).sum(); }

  Seen seen_;
  torch::nn::Sequential model_;
};

TEST_F(Freeing, WithoutEitherTheGraphKeepsEverything) {
  const DistributedDataParallel ddp(group(), *model_);
  const Tensor kept = loss();
  EXPECT_EQ(seen_.activations.alive(), kBlocks);
  EXPECT_EQ(seen_.weights.alive(), kBlocks);
}

TEST_F(Freeing, CheckpointingHoldsTheActivationsOfOneBlockAtATime) {
  checkpoint_activations(*model_);
  const DistributedDataParallel ddp(group(), *model_);
  const Tensor kept = loss();
  EXPECT_EQ(seen_.activations.alive(), 0);
  kept.backward();
  EXPECT_EQ(seen_.activations.added(), 2 * kBlocks);
  EXPECT_EQ(seen_.most_activations, 1);
}

TEST_F(Freeing, FullShardingHoldsTheWeightsOfOneRunningBlockAtATime) {
  for (const bool recomputes : {false, true}) {
    checkpoint_activations(*model_, recomputes);
    const DistributedDataParallel ddp(group(), *model_, {.sharding = Sharding::full});
    const Tensor kept = loss();
    EXPECT_EQ(seen_.weights.alive(), 0);
    kept.backward();
    EXPECT_EQ(seen_.weights.alive(), 0);
    EXPECT_EQ(seen_.most_weights, 1);
  }
}

TEST_F(Freeing, FullShardingKeepsNoCastOfAWeight) {
  const DistributedDataParallel ddp(group(), *model_, {.sharding = Sharding::full});
  Storages casts;
  const Tensor kept = [&] {
    const Autocast autocast(group().device(), at::kBFloat16);
    const Scope observer = detail::observe_casts([&](const Tensor& from, const Tensor& to) {
      if (from.dim() > 0 && from.size(0) == 8 && to.device() == group().device() &&
          to.itemsize() == 2)
        casts.add(to);
    });
    return loss();
  }();
  EXPECT_EQ(casts.added(), 4 * kBlocks);
  EXPECT_EQ(casts.alive(), 0);
}

}  // namespace
}  // namespace lockstep::test
