// What `DataParallel` cannot make equal to one process stops the job, with its cause.
#include "support/loops.h"

namespace lockstep::test {
namespace {

struct Stops : ::testing::Test {
  void SetUp() override {
    if (ranks() == 1) GTEST_SKIP() << "one rank is one process";
  }
  std::string error_in(const std::function<void()>& work) const {
    return late_error_of(parallel, work);
  }
  std::string error_in_forward(const std::function<Tensor(const Tensor&)>& forward,
                               int64_t rows = 12) {
    return error_in([&] { parallel.run(forward, numbers({rows, 6}, 0)); });
  }
  static bool is_last() { return rank() == ranks() - 1; }

  std::shared_ptr<Classifier> model = Twins<Classifier>::make(0);
  DataParallel<Classifier> parallel{group(), model};
  Tensor x = numbers({60, 6}, 0);
};

TEST_F(Stops, RanksWithOtherBatches) {
  const std::string said = c10::str("another batch on rank ", ranks() - 1);
  EXPECT_THAT(error_in([&] { parallel(is_last() ? x.roll(1, 0) : x); }),
              AllOf(HasSubstr(said), HasSubstr("input 0 differs"), HasSubstr("single worker")));
  EXPECT_THAT(error_in([&] { parallel(is_last() ? x.slice(0, 1) : x); }),
              AllOf(HasSubstr(said), HasSubstr("[59, 6] Float")));
  const auto scaled = [&](const Tensor& rows, double gain) { return model->forward(rows * gain); };
  EXPECT_THAT(error_in([&] { parallel.run(scaled, x, 1.0 + rank()); }), HasSubstr("other numbers"));
}

TEST_F(Stops, NotRanksThatOnlyRoundDifferentlyOrHaveTheSameNan) {
  x[3][2].fill_(NAN);
  EXPECT_EQ(error_in([&] { parallel(x * (1 + (1e-7 * rank()))); }), "nothing was thrown");
}

TEST_F(Stops, RanksWithOneOtherTarget) {
  for (const int64_t rows : {60, 1}) {
    const Tensor targets = torch::zeros({rows}, x.options().dtype(at::kLong));
    if (is_last()) targets[rows / 2].fill_(1);
    EXPECT_THAT(error_in([&] {
                  torch::cross_entropy_loss(parallel(x.slice(0, 0, rows)), targets).backward();
                }),
                HasSubstr(c10::str("rank ", ranks() - 1, " computed another loss")));
    model->zero_grad();
  }
}

TEST_F(Stops, OutputsThatAreNoRowsOfTheBatch) {
  const auto advice = HasSubstr("with the batch in dimension 0");
  EXPECT_THAT(error_in_forward([&](const Tensor& rows) { return model->forward(rows).mean(); }),
              AllOf(advice, HasSubstr("option scalars")));
  EXPECT_THAT(error_in_forward([&](const Tensor& rows) { return rows.mm(rows.t()); }, 7), advice);
  EXPECT_THAT(error_in_forward([&](const Tensor& rows) { return torch::cat({rows, -rows}); }),
              advice);
  EXPECT_THAT(error_in_forward([&](const Tensor& rows) { return rows.t().flatten(); }), advice);
  EXPECT_THAT(error_in([&] {
                parallel.run(
                    [](const Tensor& rows) { return std::pair(rows, rows.sum().item<double>()); },
                    x);
              }),
              HasSubstr("returned a number that differs"));
  EXPECT_THAT(error_in([&] { parallel.run([&] { return model->forward(x); }); }),
              HasSubstr("Pass the batch as an argument"));
}

TEST_F(Stops, AnEditOfASharedInputFromTheRows) {
  const Tensor totals = torch::zeros({6}, x.options());
  const auto add = [](const Tensor& rows, const Tensor& sums) { sums.add_(rows.sum(0)); };
  EXPECT_THAT(error_in([&] { parallel.run(add, x, totals); }), HasSubstr("has edited input 1"));
}

TEST_F(Stops, ATensorThatLeavesForwardByTheSide) {
  Tensor side;
  const Tensor logits = parallel.run(
      [&](const Tensor& rows) { return model->head(side = model->features(rows)); }, x);
  EXPECT_THAT(error_of([&] { (logits.sum() + side.sum()).backward(); }),
              HasSubstr("was not returned"));
  EXPECT_THAT(error_of([&] { torch::autograd::grad({logits.sum()}, {side}); }),
              HasSubstr("was not returned"));
  EXPECT_THAT(error_in_forward([&](const Tensor& rows) {
                model->stem(rows).sum().backward();
                return rows;
              }),
              HasSubstr("backward was called inside"));
}

TEST_F(Stops, AGradientThatWouldBeIncomplete) {
  const auto both = [&](const Tensor& rows) {
    const Tensor features = model->features(rows);
    return std::pair(features, model->head(features));
  };
  const auto [features, logits] = parallel.run(both, x);
  const Tensor loss = logits.sum() + features.sum();
  EXPECT_THAT(error_of([&] { torch::autograd::grad({loss}, {features}); }),
              HasSubstr("two calls of run"));
  logits.register_hook([](const Tensor&) {});
  loss.backward({}, /*retain_graph=*/true);
  features.register_hook([](const Tensor&) {});
  EXPECT_THAT(error_of([&] { loss.backward(); }), HasSubstr("two calls of run"));

  const Tensor slope =
      torch::autograd::grad({pair_loss(parallel(x))}, {model->stem->weight}, {}, true, true)[0];
  const Tensor adapted = parallel.run([&](const Tensor& rows) { return rows.mm(slope.t()); }, x);
  EXPECT_THAT(error_of([&] { adapted.sum().backward(); }), HasSubstr("Pass it as an argument"));
}

TEST(Calibration, StopsIfAForwardWithoutGradientsChangesABufferDifferently) {
  if (ranks() == 1) GTEST_SKIP();
  const auto model = Twins<Classifier>::make(0);
  const Tensor largest = model->register_buffer("largest", torch::zeros({6}, group().device()));
  const DataParallel parallel(group(), model);
  const auto observe = [&](const Tensor& rows) { largest.copy_(rows.amax(0)); };
  EXPECT_THAT(late_error_of(parallel, [&] { parallel.run(observe, numbers({7, 6}, 0)); }),
              HasSubstr("buffer \"largest\" has changed differently"));
}

TEST_F(Stops, AWeightInForwardThatIsNotRegistered) {
  const Tensor gain = numbers({6}, 1).requires_grad_();
  const auto train = [&](const std::function<Tensor()>& forward) {
    for (int step = 0; step < 3; ++step) {
      pair_loss(forward()).backward();
      torch::optim::SGD({gain}, 0.1).step();
    }
  };
  // Outside forward it has the whole batch's gradient.
  train([&] { return parallel(x * gain); });
  EXPECT_THAT(error_of([&] {
                train([&] {
                  return parallel.run(
                      [&](const Tensor& rows) { return model->forward(rows * gain); }, x);
                });
              }),
              HasSubstr("shape [6] is being trained"));
}

TEST_F(Stops, ABatchNormThatIsNotAttachedButNoInstanceNorm) {
  torch::nn::BatchNorm1d teacher(6);
  torch::nn::InstanceNorm1d of_each_row(2);
  teacher->to(group().device());
  const auto forward = [&](const Tensor& rows) {
    return teacher(of_each_row(rows.view({-1, 2, 3})).flatten(1));
  };
  const Tensor expected = forward(x);
  EXPECT_THAT(error_in_forward(forward), HasSubstr("is in no attached model"));
  synchronize_batch_norm(group(), *teacher);
  EXPECT_TRUE(close(parallel.run(forward, x), expected, 1e-4));
}

}  // namespace
}  // namespace lockstep::test
