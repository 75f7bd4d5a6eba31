// Each fused operator against its plain version in fp64: the result, the gradients, and their
// gradients.
#include <lockstep/models/scan.h>
#include <lockstep/ops/fused.h>
#include <lockstep/ops/kernels/launch.h>
#include <lockstep/ops/products.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

namespace fused = models::detail;
using Inputs = std::vector<Tensor>;
using Operator = std::function<Tensor(const Inputs&)>;

struct Comparison {
  c10::Device device;
  at::ScalarType dtype;

  // The first `activations` inputs get the dtype, and the others stay in fp32.
  void expect_same(const Operator& ours, const Operator& plain, const Inputs& values,
                   size_t activations) const {
    const auto results = [&](const Operator& function, bool is_exact, bool twice) {
      Inputs in;
      for (const Tensor& value : values) {
        const Tensor rounded = value.to(in.size() < activations ? dtype : at::kFloat);
        in.push_back(
            (is_exact ? rounded.to(at::kDouble) : rounded.to(device)).detach().requires_grad_());
      }
      const Tensor y = function(in);
      const Tensor weights =
          torch::arange(y.numel()).view(y.sizes()).remainder(7).sub(2).to(y.options());
      Inputs all = torch::autograd::grad({y}, in, {weights}, twice, twice);
      if (twice) {
        Tensor total = torch::zeros({}, y.device());
        for (const Tensor& gradient : all) total = total + gradient.square().sum();
        all = torch::autograd::grad({total + y.square().sum()}, in);
      }
      all.push_back(y);
      return all;
    };
    for (const bool twice : {false, true}) {
      if (twice && dtype != at::kFloat) continue;
      const Inputs found = results(ours, false, twice);
      const Inputs expected = results(plain, true, twice);
      for (size_t index = 0; index < found.size(); ++index) {
        EXPECT_TRUE(close(found[index].to(at::kCPU, at::kDouble), expected[index],
                          dtype == at::kFloat ? 1e-4 : 4e-2))
            << "result " << index << " of " << values[0].sizes() << " in " << dtype
            << (twice ? ", twice" : "");
      }
    }
  }
};

// Fewer channels than lanes, a ragged end, and on a GPU some that fall to the plain version.
void for_each_case(c10::Device device,
                   const std::function<void(const Comparison&, int64_t channels)>& test) {
  torch::manual_seed(0);
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const int64_t channels : {4, 7, 44}) test({device, dtype}, channels);
  }
}

void expect_norms(const Comparison& comparison, int64_t c) {
  const auto map = [&] { return torch::randn({3, 5, 3, c}); };
  for (const int variant : {0, 1, 2, 3, 4}) {
    const auto with = [variant](decltype(&fused::add_norm) function) {
      return [=](const Inputs& in) {
        const fused::Branch branch{
            variant == 0 ? Tensor() : in[1],
            variant % 2 == 1 ? torch::tensor({1.0F, 0.0F, 1.0F}).to(in[0].device()) : Tensor(),
            1.25};
        const fused::Norm norm{
            in[3],
            variant == 4 ? Tensor() : in[4],
            in[0].scalar_type(),
            variant < 2 ? torch::cat({in[1], in[2]}, 3).chunk(2, 3)[1] : Tensor(),
            1e-3,
            variant != 4};
        const auto [sum, normed] = function(in[0], branch, variant == 3 ? fused::Norm() : norm);
        // Every input has to reach the result.
        const Tensor rest = (0.5 * sum) + (0.125 * (in[1] + in[2] + in[3] + in[4]));
        return normed.defined() ? rest + normed : rest;
      };
    };
    comparison.expect_same(with(fused::add_norm), with(fused::plain_add_norm),
                           {map() + 1, map(), map(), torch::randn({c}), torch::randn({c})}, 3);
  }
}

void expect_convolutions(const Comparison& comparison, int64_t c) {
  const auto with = [](decltype(&fused::conv_silu) function) {
    return [=](const Inputs& in) {
      return function(in[0].chunk(2, 3)[1], in[1], in.size() > 2 ? in[2] : Tensor());
    };
  };
  const Tensor weight = torch::randn({c, 1, 3, 3}) / 3;
  for (const Inputs& in : {Inputs{torch::randn({2, 7, 5, 2 * c}), weight, torch::randn({c})},
                           Inputs{torch::randn({3, 1, 1, 2 * c}), weight},
                           Inputs{torch::randn({1, 29, 27, 2 * c}), weight}}) {
    comparison.expect_same(with(fused::conv_silu), with(fused::plain_conv_silu), in, 1);
  }
}

void expect_projected_scans(const Comparison& comparison, int64_t c) {
  const auto with = [](decltype(&fused::projected_scan) function) {
    return [=](const Inputs& in) { return function(in[0], {in[1], in[2], in[3], in[4], in[5]}); };
  };
  // On a GPU, the first and the last are padded to 8 and 16 columns for each route.
  for (const int64_t n : {1, 3, 4}) {
    comparison.expect_same(
        with(fused::projected_scan), with(fused::plain_projected_scan),
        {torch::randn({2, 3, 7, c}), torch::randn({4, 2 + (2 * n), c}) / c, torch::randn({4, c, 2}),
         torch::randn({4, c}), torch::randn({4 * c, n}), torch::randn({4 * c})},
        1);
  }
}

void expect_gelus(const Comparison& comparison, int64_t c) {
  // The second has several tasks, and a last group of rows that is short.
  for (const Tensor& x : {torch::randn({3, c}), 3 * torch::randn({3, 1001, c})}) {
    comparison.expect_same([](const Inputs& in) { return fused::bias_gelu(in[0], in[1]); },
                           [](const Inputs& in) { return fused::plain_bias_gelu(in[0], in[1]); },
                           {x, torch::randn({c})}, 1);
  }
}

void expect_language_operators(const Comparison& comparison, int64_t c) {
  comparison.expect_same([](const Inputs& in) { return fused::swiglu(in[0], in[1]); },
                         [](const Inputs& in) { return fused::plain_swiglu(in[0], in[1]); },
                         {4 * torch::randn({2, 9, c}), torch::randn({2, 9, c})}, 2);
  const Tensor angles = torch::randn({5, 1, c});
  const auto with = [&](decltype(&fused::rope) function) {
    return [=](const Inputs& in) {
      return function(in[0], angles.cos().to(in[0].device()), angles.sin().to(in[0].device()));
    };
  };
  comparison.expect_same(with(fused::rope), with(fused::plain_rope),
                         {torch::randn({2, 5, 3, 2 * c})}, 1);
}

void expect_exponentials(const Comparison& comparison, int64_t c) {
  for (const int64_t columns : {c, 211 * c}) {
    const Tensor logits = 5 * torch::randn({37, columns});
    logits[3][1] = -INFINITY;
    const Tensor shift = logits.amax(1, true);
    const Tensor expected = (logits.to(at::kDouble) - shift).exp();
    for (const Tensor& scale : {Tensor(), torch::randn({37, 1})}) {
      const auto moved = [&](const Tensor& x) {
        return x.defined() ? x.clone().to(comparison.device) : x;
      };
      const auto [values, sums] =
          fused::shifted_exp(moved(logits), moved(shift), moved(scale), comparison.dtype);
      EXPECT_EQ(values.scalar_type(), comparison.dtype);
      EXPECT_TRUE(close(values, scale.defined() ? expected * scale : expected,
                        comparison.dtype == at::kFloat ? 1e-6 : 4e-3));
      EXPECT_TRUE(close(sums, expected.sum(1, true), 1e-6));
    }
  }
}

// The rows take one thread, several threads, and each of those several turns.
void expect_sums_of_parts(c10::Device device) {
  for (const int64_t rows : {0, 1, 5, 77, 4500}) {
    for (const int64_t columns : {4, 1100}) {
      const Tensor parts = torch::randint(-9, 10, {rows, 3, columns}, at::kFloat);
      EXPECT_TRUE(close(models::kernels::sum_of_parts(parts.to(device)), parts.sum(0), 0))
          << parts.sizes();
    }
  }
}

TEST(Fused, SumsOfParts) { expect_sums_of_parts(at::kCPU); }
TEST(GpuFused, SumsOfParts) { expect_sums_of_parts({at::kCUDA, 0}); }

TEST(Fused, Exponentials) { for_each_case(at::kCPU, expect_exponentials); }
TEST(Fused, Norms) { for_each_case(at::kCPU, expect_norms); }
TEST(Fused, Convolutions) { for_each_case(at::kCPU, expect_convolutions); }
TEST(Fused, ProjectedScans) { for_each_case(at::kCPU, expect_projected_scans); }
TEST(Fused, Gelus) { for_each_case(at::kCPU, expect_gelus); }
TEST(Fused, SwigluAndRope) { for_each_case(at::kCPU, expect_language_operators); }

TEST(GpuFused, AllOperators) {
  for (const auto test : {expect_norms, expect_convolutions, expect_projected_scans, expect_gelus,
                          expect_language_operators, expect_exponentials})
    for_each_case({at::kCUDA, 0}, test);
}

// A row is shared by a warp, by a block, and by the largest block. The last is LibTorch's.
TEST(GpuFused, WideNorms) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    for (const int64_t channels : {252, 772, 4096, 4100})
      expect_norms({{at::kCUDA, 0}, dtype}, channels);
  }
}

// Some have a kernel of their own, and the others are cast or left to LibTorch.
TEST(GpuFused, NormsOfEveryMixtureOfDtypes) {
  const std::array dtypes{at::kFloat, at::kBFloat16, at::kHalf};
  for (int mixture = 0; mixture < 81; ++mixture) {
    const auto dtype = [&](int place) { return dtypes[mixture / place % 3]; };
    const Inputs values{torch::randn({5, 24}).to(dtype(1)), torch::randn({5, 24}).to(dtype(3)),
                        torch::randn({24}).to(dtype(9)), torch::randn({24}).to(dtype(9))};
    for (const bool adds : {false, true}) {
      const auto results = [&](decltype(&fused::add_norm) function, c10::Device device) {
        Inputs in;
        for (const Tensor& value : values) in.push_back(value.to(device).detach().requires_grad_());
        const Tensor y =
            function(in[0], {adds ? in[1] : Tensor()}, {in[2], in[3], dtype(27)}).normed;
        EXPECT_EQ(y.scalar_type(), dtype(27));
        Inputs all =
            torch::autograd::grad({y}, in, {values[0].to(y.options())}, false, false, true);
        all.push_back(y);
        return all;
      };
      const Inputs found = results(fused::add_norm, {at::kCUDA, 0});
      const Inputs expected = results(fused::plain_add_norm, at::kCPU);
      for (size_t index = 0; index < found.size(); ++index)
        EXPECT_TRUE(close(found[index], expected[index], 2e-2)) << mixture << ", result " << index;
    }
  }
}

void expect_extreme_values(c10::Device device) {
  const Tensor gate = torch::tensor({-1e30F, -200.0F, -87.5F, 0.0F, 88.5F, 200.0F, 1e30F, NAN});
  const Tensor found = fused::swiglu(gate.to(device), torch::ones({8}, device)).cpu();
  EXPECT_TRUE(torch::allclose(found, torch::silu(gate), 1e-6, 1e-7, /*equal_nan=*/true)) << found;
  const Tensor x = torch::cat({gate, torch::linspace(-8, 8, 1000)});
  EXPECT_TRUE(torch::allclose(
      fused::bias_gelu(x.to(device), torch::zeros_like(x, device)).to(at::kCPU, at::kDouble),
      torch::gelu(x.to(at::kDouble)), 1e-6, 5e-7, /*equal_nan=*/true));

  // With one pixel, y is softplus(delta) for each of the four routes.
  const Tensor delta = torch::cat({gate, torch::linspace(-30, 30, 1000)});
  const auto filled = [&](at::IntArrayRef shape, float value) {
    return torch::full(shape, value, device);
  };
  const Tensor y =
      models::cross_scan({filled({1, 1, 1, 1008}, 1), delta.to(device).expand({4, 1, 1, 1, -1}),
                          filled({4032, 1}, -1), filled({4, 1, 1, 1, 1}, 1),
                          filled({4, 1, 1, 1, 1}, 0.25), filled({4032}, 0), filled({4032}, 0)});
  EXPECT_TRUE(torch::allclose(y.flatten().to(at::kCPU, at::kDouble),
                              torch::softplus(delta.to(at::kDouble), 1, 100), 1e-5, 1e-30,
                              /*equal_nan=*/true));
}

TEST(Fused, ExtremeValuesStayFiniteAndNanStaysNan) { expect_extreme_values(at::kCPU); }
TEST(GpuFused, ExtremeValuesStayFiniteAndNanStaysNan) { expect_extreme_values({at::kCUDA, 0}); }

// The depth is a prime, has few divisors, and has many.
TEST(GpuProducts, ADeepOneInPieces) {
  for (const int64_t depth : {4099, 3 * 2053, 16384}) {
    for (const auto& [dtype, of_result] : {std::pair(at::kFloat, at::kFloat),
                                           {at::kBFloat16, at::kFloat},
                                           {at::kBFloat16, at::kBFloat16}}) {
      const Tensor a = torch::randn({4, depth, 12}).to(dtype).mT();
      const Tensor b = torch::randn({depth, 4, 8}).to(dtype);
      const Tensor found = torch::empty({4, 12, 6}, at::dtype(of_result).device(at::kCUDA));
      const auto by_route = [](const Tensor& x) { return x.transpose(0, 1).narrow(2, 0, 6); };
      nn::detail::deep_product_into(found, a.cuda(), by_route(b.cuda()));
      EXPECT_TRUE(close(found, a.to(at::kDouble).bmm(by_route(b).to(at::kDouble)),
                        of_result == at::kFloat ? 1e-4 : 1e-2));
    }
  }
}

TEST(Products, EveryLibraryTakesEveryLayout) {
  using nn::detail::Library;
  // With the narrower b, a transposed a costs more to copy than b and the result.
  for (const int64_t n : {41, 7}) {
    for (const int transposed : {0, 1, 2, 3}) {
      const Tensor a = (transposed & 1) != 0 ? torch::randn({50, 33}).t() : torch::randn({33, 50});
      const Tensor b = (transposed & 2) != 0 ? torch::randn({n, 50}).t() : torch::randn({50, n});
      const Tensor bias = torch::randn({n});
      const Tensor expected = a.to(at::kDouble).mm(b.to(at::kDouble)).to(at::kFloat);
      const Tensor found = nn::detail::product(a, b, {}, Library::onednn);
      EXPECT_TRUE(close(found, expected));
      EXPECT_TRUE(found.is_contiguous());
      EXPECT_TRUE(close(nn::detail::product(a, b, bias, Library::onednn), expected + bias));
      const Tensor narrow =
          nn::detail::product(a.to(at::kBFloat16), b.to(at::kBFloat16), {}, Library::in_fp32);
      EXPECT_TRUE(close(narrow.to(at::kFloat), expected, 1e-2));
    }
  }
}

TEST(Products, AConvolutionOfFewPixelsIsLibTorchs) {
  const Tensor filters = torch::randn({160, 3, 3, 192}).permute({0, 3, 1, 2}) / 40;
  for (const int64_t stride : {1, 2}) {
    const Comparison comparison{at::kCPU, at::kFloat};
    comparison.expect_same(
        [=](const Inputs& in) { return nn::detail::conv2d(in[0], in[1], in[2], stride, 1, 1); },
        [=](const Inputs& in) { return torch::conv2d(in[0], in[1], in[2], stride, 1); },
        {torch::randn({2, 192, 3, 4}), filters, torch::randn({160})}, 3);
  }
}

TEST(Products, LayersAreLibTorchs) {
  for_each_case(at::kCPU, [](const Comparison& comparison, int64_t c) {
    comparison.expect_same([](const Inputs& in) { return nn::detail::linear(in[0], in[1], in[2]); },
                           [](const Inputs& in) { return torch::linear(in[0], in[1], in[2]); },
                           {torch::randn({2, 3, c}), torch::randn({5, c}), torch::randn({5})}, 3);
    comparison.expect_same(
        [](const Inputs& in) { return nn::detail::conv2d(in[0], in[1], in[2], 2, 1, 1); },
        [](const Inputs& in) { return torch::conv2d(in[0], in[1], in[2], 2, 1); },
        {torch::randn({2, c, 5, 6}), torch::randn({3, c, 3, 3}), torch::randn({3})}, 3);
  });
}

}  // namespace
}  // namespace lockstep::test
