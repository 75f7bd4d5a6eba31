#include <gmock/gmock.h>

#include <lockstep/trainer/reports/progress.h>

namespace lockstep::trainer {
namespace {

TEST(Progress, ASlowRunShowsItsRate) {
  const auto line = [](double step_ms) {
    return describe_step({"train", 1, 4, {{"step_ms", step_ms}}}, 3, 3, "pairs");
  };
  EXPECT_THAT(line(60'000), testing::EndsWith("  0.067 pairs/s  2:00 left"));
  EXPECT_THAT(line(2), testing::EndsWith("  2000 pairs/s  0:00 left"));
}

}  // namespace
}  // namespace lockstep::trainer
