#include <lockstep/models/dropout.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

Tensor dropped_with(const Tensor& seeds, const Tensor& x, double p = 0.25) {
  const nn::RowSeeds scope(seeds);
  return models::dropout(x, p, true);
}

// Each correlation is of a million pairs, so chance gives it a deviation of 0.001.
TEST(Dropout, KeepsItsShareAndNeighboursAreIndependent) {
  const nn::RowSeeds seeds(torch::arange(1000));
  const auto centred = [] { return models::keep_mask({1000, 1001}, 0.3, at::kCPU) - 0.7; };
  const Tensor first = centred();
  EXPECT_NEAR(first.mean().item<double>(), 0, 2e-3);
  for (const Tensor& other : {first.roll(1, 0), first.roll(1, 1), first.roll({1, 1}, {0, 1}),
                              first.roll({1, -1}, {0, 1}), centred()})
    EXPECT_NEAR((first * other).mean().item<double>() / 0.21, 0, 4e-3);
  EXPECT_TRUE(models::keep_mask({1000, 9}, 0, at::kCPU).all().item<bool>());
  EXPECT_FALSE(models::keep_mask({1000, 9}, 1, at::kCPU).any().item<bool>());
}

void expect_masks_by_row(c10::Device device) {
  torch::manual_seed(0);
  const Tensor seeds = torch::randint(INT64_MIN, INT64_MAX, {5}, at::kLong);
  for (const int64_t width : {1, 7, 12, 2600}) {
    const Tensor factors = dropped_with(seeds, torch::ones({5, 3, width}, at::kDouble));
    for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
      const Tensor x = torch::randn({3, 3, width}).to(device, dtype).requires_grad_();
      const Tensor y = dropped_with(seeds.narrow(0, 1, 3), x);
      const Tensor of_y = torch::randn({3, 3, width}).to(device, dtype);
      const double tolerance = x.itemsize() == 2 ? 5e-3 : 1e-6;
      const auto masked = [&](const Tensor& values) {
        return values.cpu() * factors.narrow(0, 1, 3);
      };
      EXPECT_EQ(y.scalar_type(), dtype);
      EXPECT_TRUE(close(y, masked(x), tolerance)) << width << " " << dtype;
      EXPECT_TRUE(close(torch::autograd::grad({y}, {x}, {of_y})[0], masked(of_y), tolerance));
    }
  }
}

TEST(Dropout, ARowHasItsMaskInAnyBatchAndDtype) { expect_masks_by_row(at::kCPU); }
TEST(GpuDropout, ARowHasTheCpusMask) { expect_masks_by_row({at::kCUDA, 0}); }

TEST(Dropout, FollowsTheDefaultGeneratorWithoutFittingSeeds) {
  const Tensor ones = torch::ones({4, 50});
  torch::manual_seed(1);
  const Tensor first = models::dropout(ones, 0.5, true);
  EXPECT_FALSE(close(models::dropout(ones, 0.5, true), first));
  torch::manual_seed(1);
  EXPECT_TRUE(close(dropped_with(torch::arange(3), ones, 0.5), first, 0));
  EXPECT_TRUE(models::dropout(ones, 0.5, false).is_same(ones));
  EXPECT_THAT(error_of([&] { dropped_with(ones[0], ones); }), HasSubstr("one int64"));
}

TEST(Dropout, OfFeaturesTakesWholeChannels) {
  torch::manual_seed(0);
  const Tensor y = models::feature_dropout(torch::ones({40, 50, 2, 3}), 0.2, true).flatten(2);
  EXPECT_TRUE(close(y.amin(2), y.amax(2), 0));
  EXPECT_NEAR(y.mean().item<double>(), 1, 0.04);
  EXPECT_FLOAT_EQ(y.max().item<float>(), 1.25F);
}

}  // namespace
}  // namespace lockstep::test
