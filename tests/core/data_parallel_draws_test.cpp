// The ranks of a `DataParallel` share the loop's random numbers, and have their own inside forward.
#include <thread>

#include <lockstep/models/dropout.h>

#include "support/loops.h"

namespace lockstep::test {
namespace {

struct Draws : ::testing::Test {
  /// What dropout leaves of a batch of ones, in which each rank has one row.
  Tensor masks() const {
    return parallel.run([](const Tensor& x) { return torch::dropout(x, 0.5, true); },
                        torch::ones({ranks(), 200}, group().device()));
  }

  std::shared_ptr<Classifier> model = Twins<Classifier>::make(0, 0.3);
  DataParallel<Classifier> parallel{group(), model};
};

TEST_F(Draws, DifferBetweenRanksAndCallsAndLeaveTheLoopsOwnAlone) {
  torch::manual_seed(3);
  const Tensor first = masks();
  EXPECT_EQ(std::get<0>(torch::unique_dim(torch::cat({first, masks()}).cpu(), 0)).size(0),
            2 * ranks());
  if (ranks() == 1) return;
  const Tensor next = torch::cat({torch::rand({4}), torch::rand({4}, group().device()).cpu()});
  torch::manual_seed(3);
  EXPECT_TRUE(next.equal(torch::cat({torch::rand({4}), torch::rand({4}, group().device()).cpu()})));
}

TEST_F(Draws, RepeatAfterASeedOrAResume) {
  torch::manual_seed(3);
  const Tensor first = masks();
  Checkpoints checkpoints(group(), scratch_folder());
  checkpoints.track("model", *model);
  checkpoints.save(1);
  const Tensor second = masks();
  torch::manual_seed(3);
  EXPECT_TRUE(masks().equal(first));
  torch::manual_seed(4 + rank());
  checkpoints.resume();
  EXPECT_TRUE(masks().equal(second));
}

TEST_F(Draws, AreTheSameWhenABlockIsRecomputed) {
  std::vector<Tensor> gradients;
  for (const bool recomputes : {false, true}) {
    checkpoint_activations(*model, recomputes);
    torch::manual_seed(3);
    model->zero_grad();
    pair_loss(parallel(numbers({7, 6}, 0))).backward();
    gradients.push_back(model->stem->weight.grad());
  }
  EXPECT_TRUE(close(gradients[0], gradients[1]));
}

TEST_F(Draws, OfAnotherThreadGoOnDuringForward) {
  if (ranks() == 1) GTEST_SKIP();
  const auto draw = [] {
    return torch::cat({torch::rand({3}), torch::randn({20}), torch::randperm(5),
                       torch::randint(9, {4}), torch::full({6}, 0.5).bernoulli(),
                       torch::ones({7}).multinomial(2)});
  };
  torch::manual_seed(3);
  const Tensor expected = torch::cat({draw(), draw()});
  torch::manual_seed(3);
  Tensor during;
  const auto forward = [&](const Tensor& x) {
    draw();
    std::jthread([&] { during = draw(); }).join();
    return x + draw().sum().item<float>();
  };
  parallel.run(forward, numbers({7, 6}, 0));
  EXPECT_TRUE(torch::cat({during, draw()}).equal(expected));
}

TEST_F(Draws, FollowTheSeedsOfTheRows) {
  const Tensor x = numbers({7, 6}, 0);
  const auto drop = [](const Tensor& rows) { return models::dropout(rows, 0.5, true); };
  const auto with_seeds = [&](const std::function<Tensor()>& forward) {
    const nn::RowSeeds seeds(torch::arange(7));
    return forward();
  };
  EXPECT_TRUE(
      with_seeds([&] { return parallel.run(drop, x); }).equal(with_seeds([&] { return drop(x); })));
}

}  // namespace
}  // namespace lockstep::test
