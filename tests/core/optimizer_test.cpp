#include "support/twins.h"

namespace lockstep::test {
namespace {

using torch::optim::AdamWOptions;

class Optimizers : public ::testing::TestWithParam<Sharding>, protected Twins<> {
 protected:
  void backward(const Tensor& x) { ddp_.backward(ours->loss_sum(own(x)), own(x).size(0)); }

  DistributedDataParallel ddp_{group(), *ours, small_buckets(GetParam())};
  const Tensor x_ = numbers({7, 6}, 1);
};

INSTANTIATE_TEST_SUITE_P(Each, Optimizers, ::testing::Values(Sharding::none, Sharding::optimizer));

TEST_P(Optimizers, AdamWWithGroupsClippingASchedulerAndAHeadThatComesAndGoes) {
  const auto groups = [](Net& net) {
    std::vector<torch::optim::OptimizerParamGroup> all{{net.trunk->parameters()},
                                                       {net.c->parameters()}};
    all.emplace_back(
        std::vector{net.a->weight, net.a->bias, net.b->weight, net.b->bias},
        std::make_unique<AdamWOptions>(AdamWOptions(0.03).weight_decay(0).amsgrad(true)));
    return all;
  };
  AdamW our_adamw(ddp_, groups(*ours), AdamWOptions(0.01).weight_decay(0.2), {.clip_norm = 0.5});
  torch::optim::AdamW its_adamw(groups(*alone), AdamWOptions(0.01).weight_decay(0.2));
  torch::optim::StepLR our_rates(our_adamw, 2, 0.5);
  torch::optim::StepLR its_rates(its_adamw, 2, 0.5);
  for (int step = 0; step < 6; ++step) {
    our_adamw.zero_grad();
    its_adamw.zero_grad();
    ddp_.backward(ours->loss_sum(own(x_), step % 3 == 2 ? ours->b : ours->a), own(x_).size(0));
    const auto read_gradient = [&] { ours->trunk->weight.grad().sum(); };
    if (GetParam() != Sharding::none) {
      EXPECT_THAT(error_of(read_gradient), HasSubstr("is sharded"));
    }
    (alone->loss_sum(x_, step % 3 == 2 ? alone->b : alone->a) / 7).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.5);
    our_adamw.step();
    its_adamw.step();
    our_rates.step();
    its_rates.step();
    EXPECT_NEAR(our_adamw.gradient_norm().item<double>(), norm, 1e-4 * norm);
  }
  EXPECT_TRUE(same_weights(1e-4));
  ddp_.check_replicas();
}

TEST_P(Optimizers, EveryRankSeesTheWholeNorm) {
  SGD sgd(ddp_, ours->parameters(), 1, {.clip_norm = 1});
  const Tensor flat = ours->trunk->weight.flatten();
  const Tensor before = flat.detach().clone();
  ((3 * flat[0]) + (4 * flat[-1])).backward();
  sgd.step();
  EXPECT_NEAR(sgd.gradient_norm().item<double>(), 5, 1e-6);
  EXPECT_NEAR((before - ours->trunk->weight.flatten())[-1].item<double>(), 0.8, 1e-5);
}

TEST_P(Optimizers, AllSkipAStepWithANanAndSeveralEndTheRun) {
  AdamW our_adamw(ddp_, ours->parameters());
  torch::optim::AdamW its_adamw(alone->parameters());
  const Tensor poisoned = x_.clone();
  poisoned[-1][0] = NAN;
  const auto step = [&](const Tensor& x) {
    our_adamw.zero_grad();
    backward(x);
    our_adamw.step();
  };
  step(poisoned);
  EXPECT_TRUE(same_weights(0));
  step(x_);
  (alone->loss_sum(x_) / 7).backward();
  its_adamw.step();
  EXPECT_TRUE(same_weights());
  const auto many = [&] {
    for (int count = 0; count < 6; ++count) step(poisoned);
  };
  EXPECT_THAT(error_of(many), AllOf(HasSubstr("of rank " + std::to_string(ranks() - 1) + " is NaN"),
                                    HasSubstr("5 in a row")));
}

TEST_P(Optimizers, WeightsThatAllRanksLoadAfterwardsAreTheOnesThatTrain) {
  SGD our_sgd(ddp_, ours->parameters(), telling_sgd());
  torch::optim::SGD its_sgd(alone->parameters(), telling_sgd());
  for (int step = 0; step < 3; ++step) {
    for (const auto& net : {ours, alone}) {
      net->zero_grad();
      if (step == 1) net->trunk->weight.set_data(numbers({6, 40}, 5).t());
    }
    backward(x_);
    (alone->loss_sum(x_) / 7).backward();
    our_sgd.step();
    its_sgd.step();
  }
  EXPECT_TRUE(same_weights());
}

TEST_P(Optimizers, RefusesAStepOnGradientsThatWereNotReduced) {
  SGD sgd(ddp_, ours->parameters(), 0.1);
  const Scope local = ddp_.no_sync();
  backward(x_);
  EXPECT_THAT(error_of([&] { sgd.step(); }), HasSubstr("before the gradients were reduced"));
}

TEST(Sharded, AStockOptimizerIsNotLeftToDoNothing) {
  const auto net = Twins<>::make(0);
  DistributedDataParallel ddp(group(), *net, {.sharding = Sharding::optimizer});
  EXPECT_THAT(error_of([&] { SGD(ddp, net->a->parameters(), 0.1); }),
              HasSubstr("\"trunk.weight\" is trainable, but not in the optimizer"));
  net->loss_sum(numbers({2, 6}, 0)).backward();
  torch::optim::SGD stock(net->parameters(), 0.1);
  EXPECT_THAT(error_of([&] { stock.step(); }), HasSubstr("Step with lockstep's AdamW or SGD"));
}

TEST(Masters, StepsTooSmallForBf16StillAddUp) {
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer}) {
    torch::nn::Module model;
    const Tensor weight = model.register_parameter(
        "weight", torch::ones({300}, at::dtype(at::kBFloat16).device(group().device())));
    DistributedDataParallel ddp(group(), model, {.sharding = sharding});
    SGD sgd(ddp, model.parameters(), 1.0 / 1024);
    for (int step = 0; step < 64; ++step) {
      sgd.zero_grad();
      weight.sum().backward();
      sgd.step();
    }
    EXPECT_TRUE(close(weight, torch::full({300}, 1 - (64.0 / 1024)), 0));
  }
}

TEST(Masters, Bf16AndFp16WeightsInOneModel) {
  torch::nn::Module model;
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    model.register_parameter(c10::toString(dtype),
                             torch::ones({300}, at::dtype(dtype).device(group().device())));
  }
  DistributedDataParallel ddp(group(), model);
  SGD sgd(ddp, model.parameters(), 0.25);
  (model.parameters()[0].sum() + model.parameters()[1].sum()).backward();
  sgd.step();
  for (const Tensor& weight : model.parameters())
    EXPECT_TRUE(close(weight, torch::full({300}, 0.75), 0));
}

TEST(SkippedStep, LeavesNoNanInAParameterThatTheOptimizerLacks) {
  Twins<> twins;
  DistributedDataParallel ddp(group(), *twins.ours);
  SGD ours(ddp, twins.ours->a->parameters(), telling_sgd());
  torch::optim::SGD alone(twins.alone->a->parameters(), telling_sgd());
  const CapturedLog log;
  for (int step = 0; step < 8; ++step) {
    const Tensor x = numbers({6, 6}, step);
    ours.zero_grad();
    (twins.ours->loss_sum(own(x)) * (step == 1 && rank() == 0 ? NAN : 0.01)).backward();
    ours.step();
    if (step == 1) continue;
    alone.zero_grad();
    (twins.alone->loss_sum(x) * 0.01 / ranks()).backward();
    alone.step();
  }
  EXPECT_TRUE(twins.same_weights());
  EXPECT_EQ(log.count("skip that step"), rank() == 0 ? 1 : 0);
}

TEST(SkippedStep, IsTakenAfterAllIfTheUserClipsTheInfinityAway) {
  Twins<> twins;
  DistributedDataParallel ddp(group(), *twins.ours);
  const CapturedLog quiet;
  SGD ours(ddp, twins.ours->parameters(), 0.1);
  torch::optim::SGD alone(twins.alone->parameters(), 0.1);
  for (const auto& net : {twins.ours, twins.alone}) {
    (net->a->bias.sum() * INFINITY).backward();
    torch::nn::utils::clip_grad_value_(net->parameters(), 1);
  }
  ours.step();
  alone.step();
  EXPECT_TRUE(twins.same_weights());
}

TEST(SkippedStep, ThatAStockOptimizerTookIsNotSaved) {
  const auto net = Twins<>::make(0);
  DistributedDataParallel ddp(group(), *net);
  const CapturedLog quiet;
  SGD trunk(ddp, net->trunk->parameters(), 0.1);
  (net->loss_sum(numbers({2, 6}, 0)) * NAN).backward();
  trunk.step();
  torch::optim::SGD(net->a->parameters(), 0.1).step();
  EXPECT_THAT(error_of([&] { save_weights(group(), *net, scratch_folder() / "model"); }),
              HasSubstr("taken it into parameter \"a.weight\""));
}

}  // namespace
}  // namespace lockstep::test
