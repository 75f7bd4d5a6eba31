// A plain `backward()` weighs the ranks by the rows that the loader has given them.
#include "support/loops.h"

namespace lockstep::test {
namespace {

struct Weighing : ::testing::Test, Twins<Classifier> {
  /// Goes over batches of 7, 7 and 1 rows, with this rank's share and the whole batch.
  void each_batch(const std::function<void(const Tensor& share, const Tensor& whole)>& body) {
    const Tensor all = numbers({15, 6}, 0);
    const auto loader = shares_of(all, 7);
    int64_t begin = 0;
    for (const auto& batch : *loader) {
      const Tensor whole = all.slice(0, begin, begin + 7);
      for (const auto& model : {ours, alone}) {
        model->zero_grad();
        // BatchNorm cannot train on one row.
        model->train(trains && whole.size(0) > 1);
      }
      body(group().to_device(batch.data), whole);
      EXPECT_TRUE(same_gradients(1e-4)) << "from row " << begin;
      begin += 7;
    }
  }

  bool trains = true;
  DistributedDataParallel ddp{group(), *ours, small_buckets()};
};

TEST_F(Weighing, IsExactForUnevenAndEmptySharesAndForSeveralBackwards) {
  each_batch([&](const Tensor& share, const Tensor& whole) {
    for (const int power : {2, 3}) {
      const Scope local = power == 2 ? ddp.no_sync() : nullptr;
      // A mean over no rows is NaN, and so would be this product's gradient.
      (ours->forward(share).pow(power).mean() * ours->head->bias.sum()).backward();
      (alone->forward(whole).pow(power).mean() * alone->head->bias.sum()).backward();
    }
  });
}

TEST_F(Weighing, IsExactForALossOverTheWholeBatchBesideAMean) {
  each_batch([&](const Tensor& share, const Tensor& whole) {
    const Tensor own = ours->forward(share);
    (pair_loss(gather_with_gradient(group(), own)) + own.square().mean()).backward();
    const Tensor all = alone->forward(whole);
    (pair_loss(all) + all.square().mean()).backward();
  });
}

TEST_F(Weighing, IgnoresAnEvaluationInTheMiddleOfAStep) {
  const auto evaluation = shares_of(numbers({9, 6}, 1), 4);
  each_batch([&](const Tensor& share, const Tensor& whole) {
    const Tensor loss = ours->forward(share).square().mean();
    for ([[maybe_unused]] const auto& batch : *evaluation) break;
    loss.backward();
    alone->forward(whole).square().mean().backward();
  });
}

TEST_F(Weighing, IsNotAppliedTwiceToABackwardInTwoStages) {
  each_batch([&](const Tensor& share, const Tensor& whole) {
    const Tensor features = ours->features(share);
    const Tensor cut = features.detach().requires_grad_();
    ours->head(cut).square().mean().backward();
    features.backward(cut.grad());
    alone->forward(whole).square().mean().backward();
  });
}

TEST_F(Weighing, IsExactForAGradientThatWasCachedBeforeAHookRunsTheModel) {
  trains = false;
  for (const bool is_plain : {true, false}) {
    each_batch([&](const Tensor& share, const Tensor& whole) {
      const Tensor outputs = ours->forward(share).detach().requires_grad_();
      const Tensor of_all = pair_loss(gather_with_gradient(group(), outputs));
      const Tensor cached = torch::autograd::grad({of_all}, {outputs})[0];
      const Tensor loss = of_all.detach().requires_grad_();
      loss.register_hook([&](const Tensor& factor) {
        const at::AutoGradMode enable(true);
        (ours->forward(share) * cached * factor).sum().backward();
      });
      is_plain ? loss.backward() : void(ddp.backward_mean(loss, share.size(0)));
      pair_loss(alone->forward(whole)).backward();
    });
  }
}

TEST_F(Weighing, StopsIfTheLossMayComeFromBatchesThatWereSplitDifferently) {
  if (ranks() == 1) GTEST_SKIP();
  const auto labelled = shares_of(numbers({12, 6}, 0), 6);
  const auto unlabelled = shares_of(numbers({14, 6}, 1), 7);
  const auto loss_of = [&](const Tensor& share) {
    return ours->stem(group().to_device(share)).mean();
  };
  {
    auto one = labelled->begin();
    auto other = unlabelled->begin();
    EXPECT_THAT(error_of([&] { (loss_of(one->data) + loss_of(other->data)).backward(); }),
                HasSubstr("split differently"));
  }
  std::vector<Tensor> kept;
  const auto with_tail = shares_of(numbers({7, 6}, 1), 6);
  for (const auto& batch : *with_tail) kept.push_back(batch.data);
  EXPECT_THAT(error_of([&] { loss_of(kept[0]).backward(); }), HasSubstr("split differently"));
}

TEST_F(Weighing, IsRightOrStopsIfTheLoopReadsAhead) {
  const auto train = [&](int64_t samples) {
    const Tensor all = numbers({samples, 6}, 0);
    const auto loader = shares_of(all, 7);
    int64_t begin = 0;
    for (auto next = loader->begin(); next != loader->end(); begin += 7) {
      const Tensor share = group().to_device(next->data);
      ++next;
      ours->stem(share).square().mean().backward();
      alone->stem(all.slice(0, begin, begin + 7)).square().mean().backward();
      EXPECT_TRUE(same_gradients(1e-4));
    }
  };
  train(21);
  if (ranks() > 1) EXPECT_THAT(error_of([&] { train(22); }), HasSubstr("which batch"));
}

TEST_F(Weighing, TakesALossOfOneElementForALoss) {
  std::vector<Tensor> losses;
  each_batch([&](const Tensor& share, const Tensor& whole) {
    const Tensor start = torch::zeros({1}, group().device()).requires_grad_();
    losses.emplace_back(start + ours->forward(share).square().mean()).backward();
    alone->forward(whole).square().mean().backward();
  });
}

TEST_F(Weighing, StopsAtAGradientThroughAPlainCollective) {
  const Tensor y = ours->stem(numbers({2, 6}, rank()));
  EXPECT_THAT(error_of([&] { group().all_gather(y); }), HasSubstr("gather_with_gradient"));
  const Tensor sum = y.sum();
  group().all_reduce(sum);
  EXPECT_THAT(error_of([&] { sum.sqrt().backward(); }), HasSubstr("sum_with_gradient"));
}

TEST_F(Weighing, StopsAtATrainedTensorThatIsNotRegisteredButNotAtInputsOrTeachers) {
  if (ranks() == 1) GTEST_SKIP();
  const Tensor gain = torch::ones({6}, group().device()).requires_grad_();
  const auto run = [&](double rate) {
    const auto loader = shares_of(numbers({24, 6}, 0), 6);
    for (const auto& batch : *loader) {
      const Tensor x = group().to_device(batch.data).clone().requires_grad_();
      for (int attack = 0; attack < 3; ++attack) {
        ours->forward(x * gain).square().mean().backward();
        x.data().add_(x.grad());
      }
      torch::optim::SGD({gain}, rate).step();
    }
  };
  run(0);
  EXPECT_THAT(error_of([&] { run(0.1); }), HasSubstr("shape [6] is being trained"));
}

}  // namespace
}  // namespace lockstep::test
