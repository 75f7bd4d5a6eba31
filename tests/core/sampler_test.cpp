#include "support/testing.h"

namespace lockstep::test {
namespace {

TEST(Shares, TileTheBatchAndDifferByAtMostOne) {
  for (int64_t samples = 0; samples < 20; ++samples) {
    for (int64_t parts = 1; parts < 7; ++parts) {
      int64_t next = 0;
      for (int64_t part = 0; part < parts; ++part) {
        const Share share = share_of(samples, part, parts);
        EXPECT_EQ(share.begin, next);
        EXPECT_THAT(share.size - (samples / parts), ::testing::AnyOf(0, 1));
        next += share.size;
      }
      EXPECT_EQ(next, samples);
    }
  }
}

TEST(Sampler, ABatchDependsOnTheSeedAndTheEpochAlone) {
  const auto batch = [](Sampler& sampler, int64_t epoch) {
    const auto indices = sampler.batch(epoch, 1);
    return std::vector(indices.begin(), indices.end());
  };
  Sampler used(100, {.batch_size = 10, .seed = 3});
  Sampler fresh(100, {.batch_size = 10, .seed = 3});
  Sampler other(100, {.batch_size = 10, .seed = 4});
  EXPECT_NE(batch(used, 0), batch(used, 1));
  EXPECT_EQ(batch(used, 2), batch(fresh, 2));
  EXPECT_NE(batch(used, 2), batch(other, 2));
}

TEST(Schedule, WarmsUpThenFallsInACosine) {
  torch::optim::SGD sgd({torch::ones(1)}, 2);
  Schedule schedule(sgd, {.warmup_steps = 2, .cosine_steps = 6, .final_factor = 0.5});
  const double root = std::sqrt(0.5) / 2;
  for (const double expected : {1.0, 2.0, 2.0, 1.5 + root, 1.5, 1.5 - root, 1.0, 1.0}) {
    EXPECT_NEAR(sgd.param_groups()[0].options().get_lr(), expected, 1e-12);
    schedule.step();
  }
}

}  // namespace
}  // namespace lockstep::test
