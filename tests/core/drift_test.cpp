// Replicas that part are found, and weights that differ only for a moment are left alone.
#include "support/twins.h"

namespace lockstep::test {
namespace {

auto says_drifted() { return HasSubstr("the replicas have drifted apart"); }

class Drift : public ::testing::Test, protected Twins<> {
 protected:
  void SetUp() override {
    if (ranks() == 1) GTEST_SKIP() << "one rank cannot differ";
  }

  void backward() { ours->loss_sum(numbers({4, 6}, rank())).backward(); }

  // As when a scheduler follows each rank's own loss.
  void step_with_own_rate(torch::optim::Optimizer& optimizer) {
    optimizer.param_groups()[0].options().set_lr(rank() == 1 ? 0.01 : 0.1);
    backward();
    optimizer.step();
  }

  std::optional<DistributedDataParallel> ddp_{std::in_place, group(), *ours};
  torch::optim::SGD sgd_{ours->parameters(), 0.1};
};

TEST_F(Drift, IsFoundWhenTheWeightsAreSaved) {
  step_with_own_rate(sgd_);
  const auto path = scratch_folder() / "model.safetensors";
  EXPECT_THAT(error_of([&] { save_weights(group(), *ours, path); }), says_drifted());
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(Drift, IsFoundWhenACheckpointIsSaved) {
  step_with_own_rate(sgd_);
  Checkpoints checkpoints(group(), scratch_folder());
  checkpoints.track("model", *ours);
  EXPECT_THAT(error_of([&] { checkpoints.save(1); }), says_drifted());
  EXPECT_EQ(checkpoints.resume(), std::nullopt);
}

TEST_F(Drift, IsFoundAtTheFirstCollectiveAfterDetaching) {
  step_with_own_rate(sgd_);
  EXPECT_NO_THROW(ddp_.reset());
  EXPECT_THAT(error_of([] { group().any(true); }), says_drifted());
}

TEST_F(Drift, OfTheRatesStopsAShardedStep) {
  ddp_.emplace(group(), *ours, DataParallelOptions{.sharding = Sharding::optimizer});
  SGD sgd(*ddp_, ours->parameters(), 0.1);
  EXPECT_THAT(error_of([&] { step_with_own_rate(sgd); }),
              HasSubstr("the learning rates are [0.01] on rank 1 but [0.1] on rank 0"));
  EXPECT_TRUE(same_weights(0));
}

TEST_F(Drift, IsFoundInALoopThatNeverCallsBackward) {
  ddp_.emplace(group(), *ours, DataParallelOptions{.check_replicas_every = 3});
  const Tensor weight = ours->a->weight;
  for (int step = 0; step < 3; ++step) {
    const Tensor loss = ours->loss_sum(numbers({4, 6}, rank()));
    weight.mutable_grad() = torch::autograd::grad({loss}, {weight})[0];
    sgd_.step();
  }
  EXPECT_THAT(error_of([] { group().any(true); }), says_drifted());
  EXPECT_THAT(error_of([&] { ddp_->check_replicas(); }), says_drifted());
}

TEST_F(Drift, CannotComeFromRanksThatGoThroughDifferentModels) {
  Twins<> second;
  const DistributedDataParallel other(group(), *second.ours);
  const Tensor x = numbers({4, 6}, 0);
  (rank() == 0 ? ours : second.ours)->loss_sum(x).backward();
  (alone->loss_sum(x) / ranks()).backward();
  (second.alone->loss_sum(x) * (ranks() - 1) / ranks()).backward();
  EXPECT_TRUE(same_gradients());
  EXPECT_TRUE(second.same_gradients());
}

TEST_F(Drift, IsNotSeenInNoiseThatEachRankAddsAndRemoves) {
  ddp_.emplace(group(), *ours, DataParallelOptions{.check_replicas_every = 1});
  const Tensor weight = ours->trunk->weight.detach();
  for (int step = 0; step < 4; ++step) {
    const Tensor before = weight.clone();
    weight.add_(numbers(weight.sizes(), rank() + step), 0.01);
    sgd_.zero_grad();
    backward();
    weight.copy_(before);
    sgd_.step();
  }
  EXPECT_NO_THROW(ddp_->check_replicas());
}

TEST_F(Drift, IsNotSeenInTheRoundingOfNoiseThatIsSubtractedAgain) {
  const Tensor weight = ours->trunk->weight.detach();
  for (const bool saves : {true, false}) {
    ddp_.emplace(group(), *ours, DataParallelOptions{.check_replicas_every = 7});
    for (int step = 0; step < 30; ++step) {
      const Tensor noise = 0.05 * numbers(weight.sizes(), rank() + step);
      weight.add_(noise);
      sgd_.zero_grad();
      (0.01 * ours->loss_sum(numbers({4, 6}, rank()))).backward();
      weight.sub_(noise);
      sgd_.step();
    }
    EXPECT_FALSE(close(group().all_gather(weight)[0], group().all_gather(weight)[1], 0));
    if (saves) save_weights(group(), *ours, scratch_folder() / "model.safetensors");
    ddp_.reset();
    EXPECT_TRUE(close(group().all_gather(weight)[0], weight));
  }
}

TEST_F(Drift, IsSeenBesideNoiseThatIsSubtractedAgain) {
  const Tensor weight = ours->trunk->weight.detach();
  const Tensor noise = 0.05 * numbers(weight.sizes(), rank());
  weight.add_(noise);
  backward();
  weight.sub_(noise);
  EXPECT_NO_THROW(ddp_->check_replicas());
  if (rank() == 1) weight[0][0].mul_(1.01);
  EXPECT_THAT(error_of([&] { ddp_->check_replicas(); }), says_drifted());
}

TEST_F(Drift, IsSeenInNoiseThatStays) {
  const Tensor weight = ours->trunk->weight.detach();
  const auto train = [&] {
    for (int step = 0; step < 4; ++step) {
      weight.add_(numbers(weight.sizes(), rank() + step), 0.01);
      backward();
      sgd_.step();
    }
  };
  EXPECT_THAT(error_of(train), says_drifted());
}

}  // namespace
}  // namespace lockstep::test
