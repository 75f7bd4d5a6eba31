#include <thread>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/bucket.h>

#include "support/twins.h"

namespace lockstep::test {
namespace {

class Gradients : public ::testing::Test, protected Twins<> {
 protected:
  // Rank 0 has `first` samples and every other rank `rest`.
  static Share uneven(int64_t first, int64_t rest) {
    return rank() == 0 ? Share{0, first} : Share{first + ((rank() - 1) * rest), rest};
  }

  int64_t exact(const Tensor& x) { return ddp_.backward(ours->loss_sum(x), x.size(0)); }
  void whole(const Tensor& x) { (alone->loss_sum(x) / x.size(0)).backward(); }
  static Tensor mean(const Tensor& sum, const Tensor& x) { return sum / x.size(0); }

  DistributedDataParallel ddp_{group(), *ours, small_buckets()};
  const Tensor x_ = numbers({6, 6}, 1);
  const Tensor y_ = numbers({12, 6}, 2);
};

TEST_F(Gradients, EveryRankStartsFromRankZerosWeights) { EXPECT_TRUE(same_weights(0)); }

TEST_F(Gradients, PlainBackwardIsTheMeanAndStockOptimizersWork) {
  torch::optim::SGD our_sgd(ours->parameters(), telling_sgd());
  torch::optim::SGD its_sgd(alone->parameters(), telling_sgd());
  for (const bool set_to_none : {true, false, false, true}) {
    our_sgd.zero_grad(set_to_none);
    its_sgd.zero_grad(set_to_none);
    mean(ours->loss_sum(own(x_)), own(x_)).backward();
    whole(x_);
    EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(ours->parameters(), 0.1),
                torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.1), 1e-5);
    our_sgd.step();
    its_sgd.step();
    EXPECT_TRUE(same_weights());
  }
}

TEST_F(Gradients, UnevenAndEmptyShares) {
  for (const auto& [first, rest] : {std::pair{7, 1}, std::pair{8, 0}}) {
    const Tensor batch = numbers({first + (rest * (ranks() - 1)), 6}, 3);
    ours->zero_grad(false);
    alone->zero_grad(false);
    EXPECT_EQ(exact(rows(batch, uneven(first, rest))), batch.size(0));
    whole(batch);
    EXPECT_TRUE(same_gradients());
  }
}

TEST_F(Gradients, RanksRunDifferentNumbersOfMicroBatches) {
  const Tensor batch = numbers({5 + (2 * (ranks() - 1)), 6}, 3);
  {
    const Scope local = ddp_.no_sync();
    for (const Tensor& micro : rows(batch, uneven(5, 2)).split(2)) exact(micro);
  }
  ddp_.backward({}, 0);
  whole(batch);
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, PlainMicroBatchesAddUp) {
  {
    const Scope local = ddp_.no_sync();
    mean(ours->loss_sum(own(x_), ours->b), own(x_)).backward();
  }
  mean(ours->loss_sum(own(y_)), own(y_)).backward();
  mean(alone->loss_sum(x_, alone->b), x_).backward();
  whole(y_);
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, ACountOfZeroEverywhereChangesNothing) {
  EXPECT_EQ(exact(rows(x_, {0, 0})), 0);
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, ARankThatRunsOutKeepsTakingPart) {
  int steps = 0;
  for (; group().any(steps <= rank()); ++steps) {
    ours->zero_grad();
    alone->zero_grad();
    steps <= rank() ? exact(rows(y_, {int64_t{4} * rank(), 4})) : ddp_.backward({}, 0);
    whole(y_.slice(0, 4 * steps, 4 * ranks()));
    EXPECT_TRUE(same_gradients());
  }
  EXPECT_EQ(steps, ranks());
}

TEST_F(Gradients, RanksUseDifferentHeadsAndNobodyTheThird) {
  const auto loss_of = [&](Net& net, int rank) {
    return net.loss_sum(x_ + rank, rank == 0 ? net.a : net.b);
  };
  for (int step = 0; step < 2; ++step) {
    loss_of(*ours, rank()).backward();
    for (int rank = 0; rank < ranks(); ++rank) (loss_of(*alone, rank) / ranks()).backward();
    EXPECT_TRUE(same_gradients());
    EXPECT_FALSE(ours->c->weight.grad().defined());
  }
}

TEST_F(Gradients, TwoForwardsThenTwoBackwardsInEitherForm) {
  const Tensor first = ours->loss_sum(own(x_), ours->b);
  const Tensor second = ours->loss_sum(own(y_)) + ours->loss_sum(own(y_) * 2);
  ddp_.backward(first, own(x_).size(0));
  ddp_.backward(second, own(y_).size(0));
  mean(ours->loss_sum(own(x_)), own(x_)).backward();
  mean(alone->loss_sum(x_, alone->b), x_).backward();
  for (const Tensor& batch : {y_, y_ * 2, x_}) whole(batch);
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, ZeroGradDropsAnOpenAccumulationWithItsCount) {
  for (const bool set_to_none : {true, false}) {
    {
      const Scope local = ddp_.no_sync();
      exact(y_);
    }
    ours->zero_grad(set_to_none);
    alone->zero_grad(set_to_none);
    exact(own(x_));
    whole(x_);
    EXPECT_TRUE(same_gradients());
  }
}

TEST_F(Gradients, TheFirstBucketIsReducedBeforeBackwardEnds) {
  const detail::Bucket& first = *detail::find_parameter(ours->c->weight)->bucket;
  bool overlapped = false;
  const Tensor features = ours->features(own(x_));
  // Backward stands still here, before the trunk, until the head's bucket is through.
  features.register_hook([&](const Tensor&) {
    for (int wait = 0; wait < 60'000 && first.in_flight() && !overlapped; ++wait) {
      overlapped = first.in_flight()->done();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_FALSE(ours->trunk->weight.grad().defined());
  });
  (ours->a(features) + ours->b(features) + ours->c(features)).sum().backward();
  EXPECT_TRUE(overlapped);
}

TEST_F(Gradients, NoBucketWaitsForTheBiasOfAnEarlierLayer) {
  EXPECT_EQ(detail::find_parameter(ours->trunk->bias)->bucket,
            detail::find_parameter(ours->trunk->weight)->bucket);
  EXPECT_NE(detail::find_parameter(ours->trunk->bias)->bucket,
            detail::find_parameter(ours->a->weight)->bucket);
}

TEST_F(Gradients, ALinearLayerComputesItsGradientInTheBucket) {
  bool at_home = false;
  const Tensor& weight = ours->trunk->weight;
  const detail::Parameter& state = *detail::find_parameter(weight);
  // Unlike a tensor's hook, that of its node does not wait for the reduction.
  const auto node = torch::autograd::impl::grad_accumulator(weight);
  const Scope hook = detail::insert_hook(node->pre_hooks(), 0, [&](const std::vector<Tensor>& own) {
    at_home = own[0].const_data_ptr() == state.part_of(state.bucket->gradients()).const_data_ptr();
  });
  exact(own(x_));
  whole(x_);
  EXPECT_TRUE(at_home);
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, ThoseThatAUserHoldsAreNotWrittenOver) {
  const auto of_weight = [&](Net& net, bool create_graph) {
    return torch::autograd::grad({net.loss_sum(y_)}, {net.trunk->weight}, {}, {}, create_graph)[0];
  };
  const Tensor asked_for = of_weight(*ours, false).flatten();
  Tensor hooked;
  ours->trunk->weight.register_hook([&](const Tensor& gradient) { hooked = gradient; });
  exact(y_);
  EXPECT_TRUE(close(asked_for, of_weight(*alone, false).flatten()));
  EXPECT_TRUE(close(hooked, of_weight(*alone, false) / y_.size(0)));

  // A penalty on the gradient takes a second derivative.
  ours->zero_grad();
  for (const auto& net : {ours, alone}) of_weight(*net, true).square().mean().backward();
  EXPECT_TRUE(same_gradients());
}

TEST_F(Gradients, RankZeroEvaluatesAloneAndThreadsInferBesideTraining) {
  std::jthread inference([&](const std::stop_token& stop) {
    group().bind_thread();
    const torch::NoGradGuard no_grad;
    while (rank() == 0 && !stop.stop_requested()) ours->loss_sum(y_);
  });
  for (int step = 0; step < 3; ++step) {
    exact(own(x_));
    whole(x_);
  }
  EXPECT_TRUE(same_gradients());
}

TEST(TwoModels, OneBackwardRunsThroughBothWhileARankIsIdle) {
  Twins<> front;
  Twins<> back;
  DistributedDataParallel front_ddp(group(), *front.ours, small_buckets());
  const DistributedDataParallel back_ddp(group(), *back.ours, small_buckets());
  const Tensor x = numbers({6, 6}, 1);
  const auto loss_sum = [](Net& first, Net& second, const Tensor& input) {
    return second.loss_sum(first.features(input).narrow(1, 0, 6));
  };
  if (rank() == 0) {
    const Scope local = front_ddp.no_sync();
    front_ddp.backward(loss_sum(*front.ours, *back.ours, x), 6);
  }
  front_ddp.backward({}, 0);
  (loss_sum(*front.alone, *back.alone, x) / 6).backward();
  (loss_sum(*front.ours, *back.ours, own(x)) / own(x).size(0)).backward();
  (loss_sum(*front.alone, *back.alone, x) / 6).backward();
  EXPECT_TRUE(front.same_gradients());
  EXPECT_TRUE(back.same_gradients());
}

TEST(Unfreezing, AParameterJoinsAfterAttaching) {
  Twins<> twins;
  for (const auto& net : {twins.ours, twins.alone}) net->trunk->weight.set_requires_grad(false);
  DistributedDataParallel ddp(group(), *twins.ours, small_buckets());
  const Tensor x = numbers({7, 6}, 1);
  for (int step = 0; step < 4; ++step) {
    for (const auto& net : {twins.ours, twins.alone}) {
      net->zero_grad();
      net->trunk->weight.set_requires_grad(step > 0);
      net->a->bias.set_requires_grad(step != 2);
    }
    ddp.backward(twins.ours->loss_sum(own(x)), own(x).size(0));
    (twins.alone->loss_sum(x) / 7).backward();
    EXPECT_TRUE(twins.same_gradients());
  }
}

struct Oddities : torch::nn::Module {
  Oddities() {
    conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
    wide->to(at::kDouble);
    register_parameter("tied", conv->bias);
  }

  Tensor loss_sum(const Tensor& images) {
    const Tensor ids = (images.flatten(1).abs() * 3).to(at::kLong).clamp_max(9);
    const Tensor pooled = conv(images).mean({2, 3}) * conv->bias + table(ids).mean(1);
    return wide(pooled.to(at::kDouble)).square().sum();
  }

  torch::nn::Conv2d conv = register_module("conv", torch::nn::Conv2d(3, 5, 3));
  torch::nn::Embedding table = register_module(
      "table", torch::nn::Embedding(torch::nn::EmbeddingOptions(10, 5).sparse(true)));
  torch::nn::Linear wide = register_module("wide", torch::nn::Linear(5, 2));
};

TEST(Layouts, ChannelsLastMixedDtypesSparseAndTied) {
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer}) {
    Twins<Oddities> twins;
    DistributedDataParallel ddp(group(), *twins.ours, small_buckets(sharding));
    SGD sgd(ddp, twins.ours->parameters(), torch::optim::SGDOptions(0.1));
    const Tensor x = numbers({7, 3, 4, 4}, 1);
    for (const Tensor& micro : own(x).chunk(2)) {
      const Scope local = ddp.no_sync();
      ddp.backward(twins.ours->loss_sum(micro), micro.size(0));
    }
    ddp.backward({}, 0);
    sgd.step();
    (twins.alone->loss_sum(x) / 7).backward();
    for (const auto& item : twins.alone->named_parameters()) {
      if (item.key() != "tied") item.value().data().sub_(item.value().grad().to_dense(), 0.1);
    }
    EXPECT_TRUE(twins.same_weights());
  }
}

TEST(Compression, RoundsTheGradientsAndNoMore) {
  Twins<> twins;
  DistributedDataParallel ddp(group(), *twins.ours, {.compression = at::kBFloat16});
  const Tensor x = numbers({7, 6}, 1);
  ddp.backward(twins.ours->loss_sum(own(x)), own(x).size(0));
  (twins.alone->loss_sum(x) / 7).backward();
  EXPECT_TRUE(twins.same_gradients(2e-2));
  EXPECT_FALSE(twins.same_gradients(1e-6));
}

}  // namespace
}  // namespace lockstep::test
