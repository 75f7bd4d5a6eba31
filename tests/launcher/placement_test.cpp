#include <gmock/gmock.h>

#include <lockstep/launcher/placement.h>

namespace lockstep::launcher {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

Resources on(const std::string& host, int local_rank, std::vector<std::string> gpus,
             std::vector<int> cores = {0, 1, 2, 3}) {
  return {.host = host,
          .local_rank = local_rank,
          .gpus = std::move(gpus),
          .cores = std::move(cores),
          .host_cores = 4};
}

TEST(Placement, FourRanksOnTwoHostsOfTwoGpus) {
  const std::vector ranks{on("a", 0, {"a0", "a1"}), on("a", 1, {"a0", "a1"}),
                          on("b", 0, {"b0", "b1"}), on("b", 1, {"b0", "b1"})};
  EXPECT_THAT(place(ranks),
              ElementsAre(Placement{0, 2}, Placement{1, 2}, Placement{0, 2}, Placement{1, 2}));
  EXPECT_THAT(placement_table(ranks, place(ranks), "nccl"),
              HasSubstr("3     b     cuda:1  2        nccl"));
}

TEST(Placement, RanksThatWereToldToShareAGpu) {
  std::vector ranks{on("a", 0, {"a0", "a1"}), on("a", 1, {"a0", "a1"}), on("a", 2, {"a0", "a1"})};
  for (Resources& rank : ranks) rank.shares_gpu = true;
  EXPECT_THAT(place(ranks), ElementsAre(Placement{0, 1}, Placement{0, 1}, Placement{0, 1}));
}

TEST(Placement, SlurmShowsEachTaskOneGpu) {
  EXPECT_THAT(place({on("a", 0, {"a0"}), on("a", 1, {"a1"})}),
              ElementsAre(Placement{0, 2}, Placement{0, 2}));
  const auto table = [](const std::vector<Resources>& ranks) {
    return placement_table(ranks, place(ranks), "nccl");
  };
  EXPECT_THAT(table({on("a", 0, {"a0"}), on("a", 1, {"a1"})}), HasSubstr("--gpus-per-node"));
  EXPECT_THAT(table({on("a", 0, {"a0"}), on("b", 0, {"b0"})}), Not(HasSubstr("--gpus-per-node")));
}

TEST(Placement, RanksWithoutALocalNumberAreCountedOnEachHost) {
  std::vector ranks{on("a", 0, {"a0", "a1"}), on("b", 1, {"b0", "b1"}), on("a", 2, {"a0", "a1"})};
  count_local_ranks(ranks);
  EXPECT_THAT(place(ranks), ElementsAre(Placement{0, 2}, Placement{0, 4}, Placement{1, 2}));
}

TEST(Placement, NeverWrapsAround) {
  EXPECT_THAT(
      [] { place({on("a", 0, {"a0", "a1"}), on("a", 1, {"a0", "a1"}), on("a", 2, {"a0", "a1"})}); },
      ThrowsMessage<std::invalid_argument>(HasSubstr("no GPU is left for rank 2:")));
  EXPECT_THAT([] { place({on("a", 0, {"a0"}), on("a", 1, {"a0"})}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("rank 0, rank 1 would share a0")));
  EXPECT_THAT([] { place({on("a", 0, {"a0"}), on("b", 0, {})}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("no GPU is left for rank 1:")));
}

TEST(Placement, ThreadsFitTheCoresThatARankMayUse) {
  EXPECT_THAT(place({on("a", 0, {})}), ElementsAre(Placement{-1, 4}));
  EXPECT_THAT(place({on("a", 0, {}, {0}), on("a", 1, {}, {1, 2, 3})}),
              ElementsAre(Placement{-1, 1}, Placement{-1, 3}));
  Resources limited = on("a", 0, {});
  limited.core_quota = 2;
  EXPECT_THAT(place({limited}), ElementsAre(Placement{-1, 2}));
  limited.requested_threads = 7;
  EXPECT_THAT(place({limited}), ElementsAre(Placement{-1, 7}));
}

TEST(Placement, AStarvedRankGetsTheFlagThatFixesIt) {
  const std::vector pinned{on("a", 0, {}, {0}), on("a", 1, {}, {1})};
  EXPECT_THAT(placement_table(pinned, place(pinned), "shm"), HasSubstr("--bind-to none"));
  const std::vector free{on("a", 0, {}), on("a", 1, {})};
  EXPECT_THAT(placement_table(free, place(free), "shm"), Not(HasSubstr("--bind-to")));
}

}  // namespace
}  // namespace lockstep::launcher
