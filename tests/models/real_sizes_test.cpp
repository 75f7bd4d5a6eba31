// The GPU's kernels against the CPU's, which walk the data in another way, at the sizes of real
// models. LOCKSTEP_TEST_SCALE is VMamba-T's batch, and the other sizes follow it. It is 1 by
// default, which simulated GPUs can take, and 128 in tools/gpu-check.
#include <lockstep/models/scan.h>
#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/first_use.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

class GpuRealSizes : public ::testing::Test {
 protected:
  using Tensors = std::vector<Tensor>;

  static int64_t scale() {
    const char* const text = std::getenv("LOCKSTEP_TEST_SCALE");
    return text != nullptr ? std::stoi(text) : 1;
  }

  Tensor narrow(at::IntArrayRef shape) { return random(shape, at::kBFloat16); }

  static void expect_the_cpus(const Tensors& inputs, const models::detail::Trial::Operator& work) {
    EXPECT_NO_THROW(models::detail::run_trial("under test", {inputs, work, work}, {at::kCUDA, 0}))
        << inputs[0].sizes();
  }

  void expect_scan(int64_t batch, int64_t side, int64_t channels, int64_t states) {
    // Small steps and slow decays, as a model starts with, so that a state lasts for long.
    const Tensor rates = -torch::arange(1, states + 1, at::kFloat).repeat({4 * channels, 1});
    expect_the_cpus(
        {narrow({batch, side, side, channels}), narrow({4, batch, side, side, channels}),
         rates.requires_grad_(), random({4, batch, side, side, states}),
         random({4, batch, side, side, states}), random({4 * channels}),
         torch::linspace(-7, -2, 4 * channels).requires_grad_()},
        [](const Tensors& in) {
          return Tensors{models::cross_scan({in[0], in[1], in[2], in[3], in[4], in[5], in[6]})};
        });
  }

  models::detail::TrialValues random;
};

TEST_F(GpuRealSizes, VMambaT) {
  namespace fused = models::detail;
  for (const int64_t side : {56, 28, 14, 7}) {
    const int64_t channels = 96 * 56 / side;
    const std::array shape{scale(), side, side, channels};
    expect_scan(scale(), side, channels, 1);
    expect_the_cpus({narrow(shape), random({channels, 1, 3, 3})},
                    [](const Tensors& in) { return Tensors{fused::conv_silu(in[0], in[1], {})}; });
    expect_the_cpus({narrow({scale() * side * side, 4 * channels}), random({4 * channels})},
                    [](const Tensors& in) { return Tensors{fused::bias_gelu(in[0], in[1])}; });
    expect_the_cpus({random(shape), narrow(shape), random({channels}), random({channels})},
                    [](const Tensors& in) {
                      const auto [sum, normed] =
                          fused::add_norm(in[0], {in[1]}, {in[2], in[3], at::kBFloat16});
                      return Tensors{sum, normed};
                    });
  }
}

TEST_F(GpuRealSizes, VmUnet) {
  if (scale() >= 4) expect_scan(scale() / 4, 64, 192, 16);
  expect_scan(std::max<int64_t>(scale() / 4, 1), 8, 1536, 16);
}

TEST_F(GpuRealSizes, A7BModel) {
  namespace fused = models::detail;
  const int64_t tokens = 32 * scale();
  expect_the_cpus(
      {narrow({tokens, 3584}), narrow({tokens, 3584}), narrow({3584})}, [](const Tensors& in) {
        const auto [sum, normed] = fused::add_norm(
            in[0], {in[1]}, {.weight = in[2], .dtype = at::kBFloat16, .centres = false});
        return Tensors{sum, normed};
      });
  expect_the_cpus({narrow({tokens, 18944}), narrow({tokens, 18944})},
                  [](const Tensors& in) { return Tensors{fused::swiglu(in[0], in[1])}; });
  expect_the_cpus({narrow({1, tokens, 28, 128}), narrow({tokens, 1, 64}).detach(),
                   narrow({tokens, 1, 64}).detach()},
                  [](const Tensors& in) { return Tensors{fused::rope(in[0], in[1], in[2])}; });
  expect_the_cpus(
      {random({tokens, 16384}).detach(), random({tokens, 1}).detach()}, [](const Tensors& in) {
        const auto [values, sums] = fused::shifted_exp(in[0], in[1], in[1], at::kBFloat16);
        return Tensors{values, sums};
      });
}

}  // namespace
}  // namespace lockstep::test
