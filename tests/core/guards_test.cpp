// What would drift silently, and stops with a name instead.
#include "support/twins.h"

namespace lockstep::test {
namespace {

std::string last_rank() { return "rank " + std::to_string(ranks() - 1); }

TEST(Attaching, RefusesAnEmbeddingThatCountsTheTokensOfTheBatch) {
  if (ranks() == 1) GTEST_SKIP();
  using namespace torch::nn;
  const auto attach = [](const auto& layer) {
    const Sequential net({{"tokens", layer}});
    net.ptr()->to(group().device());
    return error_of([&] { DistributedDataParallel(group(), *net); });
  };
  const auto is_refused = HasSubstr("\"tokens.weight\" has the option scale_grad_by_freq");
  EXPECT_THAT(attach(Embedding(EmbeddingOptions(5, 2).scale_grad_by_freq(true))), is_refused);
  EXPECT_THAT(attach(EmbeddingBag(EmbeddingBagOptions(5, 2).scale_grad_by_freq(true))), is_refused);
  EXPECT_EQ(attach(Embedding(5, 2)), "nothing was thrown");
}

TEST(Attaching, NamesTheFirstDifferenceBetweenTheModels) {
  if (ranks() == 1) GTEST_SKIP();
  const auto attach = [](const std::function<void(Net&)>& change) {
    const auto net = Twins<>::make(0);
    if (rank() == ranks() - 1) change(*net);
    return error_of([&] { DistributedDataParallel(group(), *net); });
  };
  EXPECT_THAT(attach([](Net& net) { net.replace_module("b", torch::nn::Linear(40, 4)); }),
              HasSubstr("[" + last_rank() +
                        "] parameter \"b.weight\" is [4, 40] here but [3, 40] on rank 0"));
  EXPECT_THAT(attach([](Net& net) { net.c->to(at::kDouble); }),
              HasSubstr("\"c.weight\" is Double here but Float"));
  EXPECT_THAT(attach([](Net& net) { net.a->bias.set_requires_grad(false); }),
              HasSubstr("\"a.bias\" is frozen here"));
  EXPECT_THAT(attach([](Net& net) { net.register_buffer("extra", torch::ones(1)); }),
              HasSubstr("buffer \"extra\" exists here"));
}

TEST(Devices, TheAuditNamesWhatIsElsewhere) {
  const auto net = Twins<>::make(0);
  const Tensor here = numbers({2, 6}, 0);
  const std::map<std::string, std::vector<Tensor>> batch{{"views", {here, here.to(at::kMeta)}}};
  const std::string device = "this rank's device is " + group().device().str();
  EXPECT_NO_THROW(audit_devices(group(), *net, here));
  EXPECT_THAT(error_of([&] { audit_devices(group(), *net, here, batch); }),
              HasSubstr("tensor 1 of input 1 is on meta, but " + device));
  net->register_parameter("gain", torch::ones({2}, at::kMeta));
  net->register_buffer("mask", torch::ones({2}, at::kMeta));
  // Every rank throws rank 0's error, which names rank 0's device.
  EXPECT_THAT(error_of([&] { DistributedDataParallel(group(), *net); }),
              HasSubstr("parameter \"gain\" is on meta, buffer \"mask\" is on meta, but " +
                        group().all_gather(device)[0]));
}

TEST(Devices, NestedBatchesMoveWhole) {
  struct Own {
    auto tensors() { return std::tie(image, boxes); }
    Tensor image;
    std::optional<std::vector<Tensor>> boxes;
  };
  const Tensor one = torch::ones({1});
  auto batch =
      group().to_device(std::tuple(torch::data::Example<>(one, one), std::string("name"), 3,
                                   std::map<int, Own>{{0, {one, std::vector{one, one}}}}));
  int seen = 0;
  detail::for_each_tensor(
      batch, [&](const Tensor& tensor) { seen += tensor.device() == group().device() ? 1 : 0; });
  EXPECT_EQ(seen, 5);
}

class Guards : public ::testing::Test, protected Twins<> {
 protected:
  void backward() { ours->loss_sum(x_).backward(); }

  DistributedDataParallel ddp_{group(), *ours, {.bucket_bytes = 256, .check_replicas_every = 6}};
  Tensor x_ = numbers({4, 6}, rank());
};

TEST_F(Guards, ACastAfterAttaching) {
  ours->to(at::kDouble);
  x_ = x_.to(at::kDouble);
  EXPECT_THAT(error_of([&] { backward(); }), HasSubstr("parameter \"trunk.weight\" was Float"));
}

TEST_F(Guards, AReplacedHeadEvenIfNothingElseTrains) {
  for (const Tensor& parameter : ours->parameters()) parameter.set_requires_grad(false);
  ours->a = ours->replace_module("a", torch::nn::Linear(40, 3));
  ours->a->to(group().device());
  EXPECT_THAT(error_of([&] { backward(); }),
              HasSubstr("parameter \"a.weight\" was added, replaced"));
}

TEST_F(Guards, ALoadOnOneRankOnly) {
  if (ranks() == 1) GTEST_SKIP();
  backward();
  if (rank() == ranks() - 1) ours->b->weight.set_data(torch::zeros_like(ours->b->weight));
  EXPECT_THAT(error_of([&] { backward(); }),
              HasSubstr("parameter \"b.weight\" on " + last_rank() + " differs"));
}

TEST_F(Guards, ThePeriodicCheckFindsAFlippedBit) {
  if (ranks() == 1) GTEST_SKIP();
  if (rank() == ranks() - 1) ours->c->bias.variable_data().view(at::kInt)[0].bitwise_xor_(1);
  for (int step = 0; step < 5; ++step) backward();
  EXPECT_THAT(error_of([&] { backward(); }), HasSubstr("parameter \"c.bias\" on " + last_rank()));
}

TEST_F(Guards, MixingTheTwoForms) {
  {
    const Scope local = ddp_.no_sync();
    ddp_.backward(ours->loss_sum(x_), 4);
  }
  EXPECT_THAT(error_of([&] { backward(); }), HasSubstr("mixed within one accumulation"));
}

TEST_F(Guards, ABadLossOrCount) {
  const Tensor loss = ours->loss_sum(x_);
  EXPECT_THAT(error_of([&] {
                ddp_.backward(loss, torch::ones({}, at::dtype(at::kLong).device(at::kMeta)));
              }),
              HasSubstr("the count is on meta"));
  EXPECT_THAT(error_of([&] { ddp_.backward(loss, -1); }), HasSubstr("the count is -1"));
  EXPECT_THAT(error_of([&] { ddp_.backward(loss.detach(), 4); }), HasSubstr("does not depend"));
  EXPECT_EQ(ddp_.backward(loss, torch::tensor(4)), 4 * ranks());
}

TEST_F(Guards, ANanStopsTheRunOnlyOnceAWeightHasTakenItUp) {
  if (rank() == ranks() - 1) x_[0][0] = NAN;
  for (int skipped = 0; skipped < 50; ++skipped) {
    ours->zero_grad();
    backward();
  }
  ddp_.check_replicas();
  torch::optim::SGD(ours->a->parameters(), 0.1).step();
  const auto go_on = [&] {
    backward();
    if (group().device().is_cuda()) backward();  // A GPU's verdict is read a step late.
  };
  EXPECT_THAT(error_of(go_on), AllOf(HasSubstr("the gradient of " + last_rank() + " is NaN"),
                                     HasSubstr("taken it into parameter \"a.weight\"")));
}

TEST(Overflow, OfTheSumAloneCountsAsInfinite) {
  if (ranks() == 1) GTEST_SKIP() << "one rank adds nothing";
  torch::nn::Module model;
  const Tensor weight = model.register_parameter(
      "weight", torch::ones({300}, at::dtype(at::kHalf).device(group().device())));
  const DistributedDataParallel ddp(group(), model);
  (weight[299] * 40'000).backward();
  torch::optim::SGD(model.parameters(), 0.1).step();
  EXPECT_THAT(error_of([&] { ddp.check_replicas(); }), HasSubstr("NaN or infinite in backward #1"));
}

TEST_F(Guards, ABackwardThatThrewOnAllRanksLeavesNoTrace) {
  const Tensor features = ours->features(x_);
  features.register_hook([](const Tensor&) { throw std::runtime_error("out of memory"); });
  EXPECT_THAT(error_of([&] { ddp_.backward(ours->c(features).sum(), 4); }),
              HasSubstr("out of memory"));
  ours->zero_grad();
  const Tensor batch = numbers({7, 6}, 1);
  ddp_.backward(ours->loss_sum(own(batch)), own(batch).size(0));
  (alone->loss_sum(batch) / 7).backward();
  EXPECT_TRUE(same_gradients());
}

TEST(FailedBackward, AStepAfterItUsesTheEarlierMicroBatches) {
  for (const bool stock : {true, false}) {
    Twins<> twins;
    DistributedDataParallel ddp(group(), *twins.ours, small_buckets());
    const Tensor x = numbers({7, 6}, 1);
    {
      const Scope local = ddp.no_sync();
      ddp.backward(twins.ours->loss_sum(own(x)), own(x).size(0));
    }
    const Tensor failing = twins.ours->loss_sum(x);
    failing.register_hook([](const Tensor&) { throw std::runtime_error("out of memory"); });
    EXPECT_THAT(error_of([&] { ddp.backward(failing, 7); }), HasSubstr("out of memory"));
    if (stock) {
      torch::optim::SGD sgd(twins.ours->parameters(), 0.1);
      EXPECT_THAT(error_of([&] { sgd.step(); }), HasSubstr("because backward has thrown"));
      ddp.backward({}, 0);
      sgd.step();
    } else {
      SGD(ddp, twins.ours->parameters(), 0.1).step();
    }
    (twins.alone->loss_sum(x) / 7).backward();
    torch::optim::SGD(twins.alone->parameters(), 0.1).step();
    EXPECT_TRUE(twins.same_weights()) << stock;
  }
}

TEST(FailedBackward, LeavesNoNanInTheRunningStatistics) {
  torch::nn::BatchNorm1d norm(6);
  norm->to(group().device());
  DistributedDataParallel ddp(group(), *norm);
  const Tensor y = norm(numbers({4, 6}, 0) * NAN);
  y.register_hook([](const Tensor&) { throw std::runtime_error("found a NaN"); });
  EXPECT_THAT(error_of([&] { ddp.backward(y.sum(), 4); }), HasSubstr("found a NaN"));
  EXPECT_TRUE(close(norm->running_mean, torch::zeros_like(norm->running_mean), 0));
}

TEST_F(Guards, ThePortCheckPassesARightLoopAndNamesWhereAWrongOneDiffers) {
  const Tensor batch = numbers({7, 6}, 1);
  EXPECT_NO_THROW(check_port(ddp_, 7, [&](Share share) {
    ddp_.backward(ours->loss_sum(rows(batch, share)), share.size);
  }));
  if (ranks() == 1) return;
  const auto mean_of_unequal_shares = [&](Share share) {
    (ours->loss_sum(rows(batch, share)) / share.size).backward();
  };
  EXPECT_THAT(error_of([&] { check_port(ddp_, 7, mean_of_unequal_shares); }),
              HasSubstr("the gradient of \"trunk.weight\" differs"));
}

TEST(Detaching, LeavesAPlainModel) {
  Twins<> twins;
  {
    const DistributedDataParallel ddp(group(), *twins.ours);
  }
  if (rank() > 0) return;
  for (const auto& net : {twins.ours, twins.alone}) net->loss_sum(numbers({3, 6}, 0)).backward();
  EXPECT_TRUE(twins.same_gradients(0));
}

}  // namespace
}  // namespace lockstep::test
