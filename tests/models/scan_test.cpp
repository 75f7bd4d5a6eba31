#include <ATen/Parallel.h>

#include <lockstep/ops/fused/scan.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

using models::CrossScan;
using models::detail::ScanPlan;
using Scan = std::function<Tensor(const CrossScan&)>;

constexpr std::array kInputs{"u", "delta", "A", "B", "C", "D", "delta_bias"};

void check_plan(const ScanPlan& plan, at::ScalarType dtype, int64_t states, c10::Device device) {
  models::detail::TrialValues random;
  for (const models::detail::ScanVariant variant : {models::detail::ScanVariant{},
                                                    {.has_logs = true},
                                                    {.is_crossed = false, .has_softplus = false}}) {
    const auto trial = models::detail::scan_trial(random, dtype, states, plan, variant);
    EXPECT_NO_THROW(models::detail::run_trial("cross_scan", trial, device))
        << plan.chunks << " chunks, " << states << " states";
  }
}

// The fused scan as a plain one: each group in turn is the first route of a map one pixel high.
Tensor as_selective_scan(const Scan& fused, const std::vector<Tensor>& in) {
  const int64_t groups = in[3].size(1);
  std::vector<Tensor> outputs;
  for (int64_t group = 0; group < groups; ++group) {
    const auto part = [&](int index, int dim) { return in[index].chunk(groups, dim)[group]; };
    const auto map = [](const Tensor& sequence) { return sequence.transpose(1, 2).unsqueeze(1); };
    const auto first_of_four = [](const Tensor& x) {
      return torch::stack({x, x * 0, x * 0, x * 0});
    };
    const Tensor y = fused(
        {map(part(0, 1)), first_of_four(map(part(1, 1))), first_of_four(part(2, 0)).flatten(0, 1),
         first_of_four(map(part(3, 1).squeeze(1))), first_of_four(map(part(4, 1).squeeze(1))),
         first_of_four(part(5, 0)).flatten(), first_of_four(part(6, 0)).flatten()});
    outputs.push_back(y.squeeze(1).transpose(1, 2));
  }
  return torch::cat(outputs, 1);
}

void expect_published_numbers(const std::function<Tensor(const std::vector<Tensor>&)>& run,
                              c10::Device device = at::kCPU) {
  for (const char* name : {"vmamba/scan_n1.safetensors", "vmamba/scan_n16.safetensors"}) {
    const io::TensorFile file = io::open_safetensors(reference_file(name));
    std::vector<Tensor> in(kInputs.size());
    std::ranges::transform(kInputs, in.begin(), [&](const char* key) {
      return file.at(key).read().to(device).requires_grad_();
    });
    const Tensor y = run(in);
    y.backward(file.at("grad.y").read().to(device));
    EXPECT_TRUE(close(y, file.at("y").read(), 1e-4)) << name;
    for (size_t index = 0; index < in.size(); ++index) {
      EXPECT_TRUE(
          close(in[index].grad(), file.at(std::string("grad.") + kInputs[index]).read(), 1e-4))
          << name << kInputs[index];
    }
  }
}

// Shapes are {batch, H, W, E, N}.
void expect_the_reference(const Scan& fused, c10::Device device = at::kCPU) {
  for (const auto& [b, h, w, e, n] : std::vector<std::array<int64_t, 5>>{{1, 1, 1, 1, 1},
                                                                         {2, 4, 4, 32, 1},
                                                                         {1, 7, 5, 70, 3},
                                                                         {3, 1, 33, 5, 16},
                                                                         {1, 37, 9, 34, 2},
                                                                         {1, 19, 1, 6, 1},
                                                                         {3, 13, 11, 36, 1},
                                                                         {1, 5, 4, 8, 17},
                                                                         {1, 3, 6, 7, 40},
                                                                         {0, 3, 3, 4, 1}}) {
    std::vector<Tensor> in{torch::randn({b, h, w, e}),    torch::randn({4, b, h, w, e}),
                           -torch::rand({4 * e, n}),      torch::randn({4, b, h, w, n}),
                           torch::randn({4, b, h, w, n}), torch::randn({4 * e}),
                           torch::randn({4 * e})};
    for (Tensor& tensor : in) tensor = tensor.to(device).requires_grad_();
    const CrossScan inputs{in[0], in[1], in[2], in[3], in[4], in[5], in[6]};
    const Tensor d_y = torch::randn_like(in[0]);
    const Tensor found = fused(inputs);
    const Tensor expected = models::cross_scan_reference(inputs);
    EXPECT_TRUE(close(found, expected, 1e-4));
    const auto found_gradients = torch::autograd::grad({found}, in, {d_y});
    const auto gradients = torch::autograd::grad({expected}, in, {d_y});
    for (size_t index = 0; index < in.size(); ++index)
      EXPECT_TRUE(close(found_gradients[index], gradients[index], 1e-4)) << kInputs[index];
  }
}

TEST(Scan, TheReferenceGivesThePublishedNumbers) {
  expect_published_numbers([](const auto& in) {
    return models::selective_scan(in[0], in[1], in[2], in[3], in[4], in[5], in[6]);
  });
}

TEST(Scan, TheCpuKernelOnAnyNumberOfThreads) {
  const int usual = at::get_num_threads();
  for (const int threads : {1, 3, usual}) {
    at::set_num_threads(threads);
    expect_published_numbers(
        [](const auto& in) { return as_selective_scan(models::cross_scan, in); });
    expect_the_reference(models::cross_scan);
  }
}

TEST(Scan, TheCpuKernelIn16Bits) {
  for (const auto dtype : {at::kHalf, at::kBFloat16}) {
    for (const int64_t states : {1, 2}) check_plan({}, dtype, states, at::kCPU);
  }
}

TEST(Scan, TheFirstUseCheckCatchesAKernelThatSkipsASample) {
  models::detail::TrialValues random;
  models::detail::Trial trial = models::detail::scan_trial(random, at::kFloat, 1, {}, {});
  trial.kernel = [kernel = trial.kernel](std::vector<Tensor> in) {
    in[0] = torch::cat({in[0].slice(0, 0, 1).detach(), in[0].slice(0, 1)});
    return kernel(in);
  };
  EXPECT_THAT(error_of([&] { models::detail::run_trial("cross_scan", trial, at::kCPU); }),
              HasSubstr("cross_scan disagrees"));
}

TEST(GpuScan, OnlyASmallGridIsCutIntoChunks) {
  using models::detail::plan_scan;
  const int64_t tasks = 2 * 4 * 96 / 32;
  // With one state, a warp has two tasks.
  EXPECT_GE(tasks * plan_scan({2, 128, 128, 96}, 1, at::kCUDA).chunks / 2, 2000);
  EXPECT_GE(tasks * plan_scan({2, 128, 128, 96}, 16, at::kCUDA).chunks, 2000);
  EXPECT_EQ(plan_scan({128, 56, 56, 96}, 1, at::kCUDA).chunks, 1);
  EXPECT_EQ(plan_scan({8, 7, 7, 768}, 1, at::kCUDA).chunks, 1);
}

TEST(GpuScan, TheKernelGivesThePublishedNumbers) {
  expect_published_numbers([](const auto& in) { return as_selective_scan(models::cross_scan, in); },
                           at::kCUDA);
  expect_the_reference(models::cross_scan, at::kCUDA);
}

TEST(GpuScan, EveryKernelWithAndWithoutChunks) {
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const int64_t states : {1, 3, 16}) {
      for (const ScanPlan& plan :
           {ScanPlan{1, 32, true}, ScanPlan{2, 32, false}, ScanPlan{9, 32, true}})
        check_plan(plan, dtype, states, {at::kCUDA, 0});
    }
  }
}

TEST(GpuScan, WithDeterministicAlgorithmsTheRoutesTakeTurns) {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
  EXPECT_FALSE(models::detail::plan_scan({2, 5, 7, 40}, 1, at::kCUDA).routes_at_once);
  expect_the_reference(models::cross_scan, at::kCUDA);
  at::globalContext().setDeterministicAlgorithms(false, false);
}

}  // namespace
}  // namespace lockstep::test
