// Each use of a sharded gradient or weight has its effect in one process, or throws by name.
#include "support/loops.h"

namespace lockstep::test {
namespace {

struct ShardedUse : EachSharding, Twins<Classifier> {
  void backward(int seed, double weight = 1) {
    const Tensor x = numbers({6 * seed, 6}, seed);
    ddp.backward(ours->forward(own(x)).square().sum() * weight, own(x).size(0));
    (alone->forward(x).square().sum() * weight / x.size(0)).backward();
  }
  void step() {
    our_sgd.step();
    its_sgd.step();
  }
  std::string error_in_reading() const {
    return error_of([&] { ours->stem->weight.grad().sum(); });
  }

  DistributedDataParallel ddp{group(), *ours, small_buckets(GetParam())};
  SGD our_sgd{ddp, ours->parameters(), telling_sgd()};
  torch::optim::SGD its_sgd{alone->parameters(), telling_sgd()};
};
INSTANTIATE_TEST_SUITE_P(Both, ShardedUse, ::testing::Values(Sharding::optimizer, Sharding::full));

TEST_P(ShardedUse, ReductionsAddUpUntilAnyZeroGrad) {
  backward(1);
  for (const auto& model : {ours, alone}) model->zero_grad();
  backward(2);
  backward(3);
  // This one reaches only the stem.
  for (const auto& model : {ours, alone}) model->stem->weight.square().sum().backward();
  step();
  EXPECT_TRUE(same_weights(1e-4));
}

TEST_P(ShardedUse, ANanInAnEarlierReductionSkipsTheStep) {
  const CapturedLog quiet;
  backward(1, NAN);
  backward(2);
  our_sgd.step();
  EXPECT_TRUE(same_weights(1e-4));
}

TEST_P(ShardedUse, AGradientThrowsByNameWheneverOneProcessWouldHaveOne) {
  const auto by_name = HasSubstr("\"stem.weight\" is sharded");
  backward(1);
  EXPECT_THAT(error_in_reading(), by_name);
  step();
  EXPECT_THAT(error_in_reading(), by_name);
  EXPECT_THAT(error_of([&] { our_sgd.step(); }), HasSubstr("a step has used up"));
  EXPECT_THAT(error_of([&] { ours->stem->weight.sum().backward(); }),
              HasSubstr("Call zero_grad()"));
  our_sgd.zero_grad(/*set_to_none=*/false);
  EXPECT_THAT(error_in_reading(), by_name);
  ours->zero_grad();
  EXPECT_FALSE(ours->stem->weight.grad().defined());
  our_sgd.step();
  EXPECT_TRUE(same_weights(1e-4));
}

TEST_P(ShardedUse, BackwardMayGoThroughAModelThatWasFrozenAfterItsStep) {
  backward(1);
  step();
  const Tensor x = numbers({6, 6}, 0).requires_grad_();
  const Tensor share = own(x).detach().requires_grad_();
  for (const auto& model : {ours, alone}) {
    for (const Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  }
  ddp.backward_mean(ours->forward(share).square().mean(), share.size(0));
  alone->forward(x).square().mean().backward();
  EXPECT_TRUE(close(share.grad(), own(x.grad()), 1e-3));
}

TEST_P(ShardedUse, AWriteThroughDataMustBeTheSameOnAllRanks) {
  const auto write = [](Classifier& model, double value) {
    model.first->inside([&] { model.first->linear->weight.data()[0].fill_(value); });
  };
  for (const int round : {1, 2}) {
    our_sgd.zero_grad();
    its_sgd.zero_grad();
    for (const auto& model : {ours, alone}) write(*model, 0.1 * round);
    backward(round);
    step();
  }
  EXPECT_TRUE(same_weights(1e-4));
  if (ranks() == 1) return;
  // The row lies in rank 0's slice, which would overwrite this rank's.
  EXPECT_THAT(late_error_of(ddp,
                            [&] {
                              our_sgd.zero_grad();
                              write(*ours, rank() == 1 ? 0.5 : 0.2);
                              backward(1);
                              our_sgd.step();
                            }),
              HasSubstr("was edited differently on rank 1"));
  // Otherwise detaching would report the drift again.
  nn::fill(
      *ours,
      [&](const std::string& name) {
        return name == "first.linear.weight" ? alone->first->linear->weight : Tensor();
      },
      group().device());
}

struct Rotation : torch::nn::Module, nn::Block {
  Tensor turn = register_parameter("turn", torch::randn({100}, at::kComplexFloat));
};

TEST(Ema, AveragesAComplexParameterUnderFullSharding) {
  Twins<Rotation> twins;
  DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
  Ema ema(ddp, 0.75);
  const Tensor start = twins.alone->turn.detach();
  twins.ours->turn.set_data(start * 3);
  ema.update();
  const Scope averaged = ema.swap_in();
  EXPECT_TRUE(close(torch::view_as_real(whole_parameter(group(), twins.ours->turn)),
                    torch::view_as_real(start * 1.5)));
}

}  // namespace
}  // namespace lockstep::test
