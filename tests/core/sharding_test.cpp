#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/bucket.h>
#include <lockstep/models/vmamba.h>

#include "support/blocks.h"

namespace lockstep::test {
namespace {

TEST(FullSharding, EqualsOneProcessWithReusedFrozenAndRecomputedBlocks) {
  for (const bool recompute : {false, true}) {
    Twins<Tower> twins;
    for (const auto& tower : {twins.ours, twins.alone})
      tower->second->linear->weight.set_requires_grad(false);
    checkpoint_activations(*twins.ours, recompute);
    DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
    SGD ours(ddp, twins.ours->parameters(), telling_sgd());
    torch::optim::SGD alone(twins.alone->parameters(), telling_sgd());
    for (int step = 0; step < 3; ++step) {
      const Tensor x = numbers({7, 20}, step);
      ours.zero_grad();
      alone.zero_grad();
      (twins.alone->loss_sum(x) / 7).backward();
      alone.step();
      recompute ? void(ddp.backward(twins.ours->loss_sum(own(x)), own(x).size(0)))
                : (twins.ours->loss_sum(own(x)) * ranks() / 7).backward();
      ours.step();
    }
    EXPECT_TRUE(twins.same_weights(1e-4));
  }
}

TEST(FullSharding, TrainsAVMambaThatNoRankEverHoldsWithMicroBatchesAndEmptyShares) {
  const models::VMambaOptions options{.width = 8, .depths = {1, 2}, .num_classes = 4};
  models::VMamba alone(options);
  nn::fill(*alone, nn::seeded_weights(*alone, 3), group().device());
  models::VMamba ours = [&] {
    const nn::WithoutStorage later;
    return models::VMamba(options);
  }();
  DistributedDataParallel ddp(
      group(), *ours, {.sharding = Sharding::full, .weights = nn::seeded_weights(*ours, 3)});
  SGD our_sgd(ddp, ours->parameters(), telling_sgd());
  torch::optim::SGD its_sgd(alone->parameters(), telling_sgd());
  for (int step = 0; step < 2; ++step) {
    const Tensor x = numbers({4, 3, 12, 12}, step);
    const auto halves = own(x).tensor_split(2);
    for (const int half : {0, 1}) {
      const Scope local = half == 0 ? ddp.no_sync() : nullptr;
      ddp.backward(ours(halves[half]).logsumexp(1).sum(), halves[half].size(0));
    }
    our_sgd.step();
    our_sgd.zero_grad();
    its_sgd.zero_grad();
    alone(x).logsumexp(1).mean().backward();
    its_sgd.step();
  }

  const auto path = scratch_folder() / "model.safetensors";
  save_weights(group(), *ours, path);
  const io::TensorFile saved = io::open_safetensors(path);
  int64_t all = 0;
  int64_t held = 0;
  for (const auto& item : alone->named_parameters()) {
    EXPECT_TRUE(close(saved.at(item.key()).read(), item.value(), 1e-4, 1e-6)) << item.key();
    const Tensor sharded = ours->named_parameters()[item.key()];
    EXPECT_THAT(error_of([&] { sharded.clone(); }), HasSubstr(item.key() + "\" is fully sharded"));
    all += sharded.numel();
    held += detail::shard_of(sharded).values.numel();
  }
  EXPECT_EQ(group().reduce(held), all);
}

TEST(FullSharding, AtMostThreeBlocksHaveWholeGradientsAtOnce) {
  torch::nn::Module model;
  std::vector<std::shared_ptr<Residual>> blocks;
  for (int index = 0; index < 12; ++index) {
    blocks.push_back(model.register_module(std::to_string(index), Twins<Residual>::make(index, 0)));
  }
  DistributedDataParallel ddp(group(), model, {.sharding = Sharding::full});
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> gradients;
  int64_t most_alive = 0;
  Tensor x = numbers({4, 20}, 0).requires_grad_();
  for (const auto& block : blocks) {
    // This runs after the block's backward, and before its gradients are sent.
    x = x.clone();
    x.register_hook([&, block](const Tensor&) {
      const Tensor& whole = detail::find_parameter(block->linear->weight)->bucket->gradients();
      gradients.push_back(whole.storage().getWeakStorageImpl());
      most_alive = std::max<int64_t>(
          most_alive, std::ranges::count_if(gradients, [](auto& each) { return !each.expired(); }));
    });
    x = block->forward(x.clone());
  }
  ddp.backward(x.sum(), 4);
  EXPECT_EQ(gradients.size(), blocks.size());
  EXPECT_LE(most_alive, 3);
}

TEST(FullSharding, RefusesAModelWithoutBlocks) {
  const auto net = Twins<>::make(0);
  EXPECT_THAT(
      error_of([&] { DistributedDataParallel(group(), *net, {.sharding = Sharding::full}); }),
      HasSubstr("lockstep::nn::Block"));
}

TEST(Unshard, SucceedsForAModelThatIsWholeAlready) {
  const auto model = Twins<Tower>::make(0);
  EXPECT_NE(unshard(group(), *model, INT64_MAX), nullptr);
  const DistributedDataParallel ddp(group(), *model, {.sharding = Sharding::optimizer});
  EXPECT_NE(unshard(group(), *model, INT64_MAX), nullptr);
}

TEST(FullSharding, AnUnshardedModelRunsOnOneRankAloneIfItFits) {
  Twins<Tower> twins;
  DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
  const at::NoGradGuard no_grad;
  for (const auto& tower : {twins.ours, twins.alone}) tower->eval();
  const Tensor x = numbers({7, 20}, 0);
  EXPECT_EQ(unshard(group(), *twins.ours, group().rank() == 0 ? INT64_MAX : 0), nullptr);
  {
    const Scope whole = unshard(group(), *twins.ours);
    EXPECT_NE(whole, nullptr);
    for (int call = 0; call <= group().rank(); ++call)
      EXPECT_TRUE(twins.ours->loss_sum(x).allclose(twins.alone->loss_sum(x)));
  }
  EXPECT_ANY_THROW(twins.ours->first->linear->weight.clone());
  EXPECT_TRUE(twins.ours->loss_sum(x).allclose(twins.alone->loss_sum(x)));
}

}  // namespace
}  // namespace lockstep::test
