// Operators on a GPU against the same on the CPU, with their gradients. On real hardware these
// tests check what the simulator's stand-ins assume.
#include "support/testing.h"

namespace lockstep::test {
namespace {

using Tensors = std::vector<Tensor>;
using Formula = std::function<Tensor(const Tensors&)>;
using Shapes = std::vector<std::vector<int64_t>>;

::testing::AssertionResult agrees(const Formula& formula, const Shapes& shapes,
                                  at::ScalarType dtype = at::kFloat, const Formula& plain = {}) {
  const auto results = [&](const Formula& run, const at::TensorOptions& options) {
    torch::manual_seed(0);
    Tensors inputs;
    for (const auto& shape : shapes) {
      inputs.push_back(torch::randn(shape).to(dtype).to(options).requires_grad_());
    }
    const Tensor y = run(inputs);
    const Tensor weights = torch::arange(y.numel()).sin().view(y.sizes()).to(dtype).to(y.options());
    Tensors all = torch::autograd::grad({y}, inputs, {weights});
    all.push_back(y);
    return all;
  };
  const Tensors expected = results(plain ? plain : formula, at::dtype(at::kFloat));
  const Tensors found = results(formula, at::dtype(dtype).device(at::kCUDA));
  for (size_t index = 0; index < found.size(); ++index) {
    auto verdict = close(found[index], expected[index], dtype == at::kFloat ? 1e-4 : 2e-2);
    if (!verdict) return verdict << " in result " << index;
  }
  return ::testing::AssertionSuccess();
}

TEST(GpuOperators, ProductsReductionsAndActivationsInEachDtype) {
  const Formula formula = [](const Tensors& in) {
    const Tensor x = at::layer_norm(at::linear(in[0], in[1], in[2]), {8}, in[2], in[2]);
    return at::log_sigmoid(at::rms_norm(x, {8}, in[2])).softmax(2, at::kFloat).cumsum(1);
  };
  for (const auto dtype : {at::kFloat, at::kHalf}) {
    EXPECT_TRUE(agrees(formula, {{2, 5, 16}, {8, 16}, {8}}, dtype)) << dtype;
  }
}

TEST(GpuOperators, ThoseThatReadTheirOwnResultsOrCompileAtFirstUse) {
  EXPECT_TRUE(agrees([](auto& in) { return in[0].masked_select(in[0] > 0); }, {{7, 3}}));
  EXPECT_TRUE(
      agrees([](auto& in) { return in[0].index({in[0].sum(1) > 0}); }, {{9, 3}}, at::kHalf));
  EXPECT_TRUE(agrees([](auto& in) { return in[0].erfc(); }, {{7}}));
  EXPECT_TRUE(agrees([](auto& in) { return at::view_as_real(at::fft_rfft(in[0])); }, {{8}}));
}

TEST(GpuOperators, ConvolutionsAndBatchNormKeepChannelsLast) {
  const auto network = [](const Tensors& in) {
    const Tensor x = in[0].contiguous(at::MemoryFormat::ChannelsLast);
    const Tensor mean = in[2].new_zeros({4});
    const Tensor y = at::batch_norm(at::conv2d(x, in[1], {}, 2, 1), in[2], in[3], mean,
                                    at::ones_like(mean), true, 0.5, 1e-5, true);
    EXPECT_TRUE(y.is_contiguous(at::MemoryFormat::ChannelsLast));
    return at::conv_transpose2d(y + mean.view({4, 1, 1}), in[1], in[3].narrow(0, 0, 3), 2, 1, 1);
  };
  EXPECT_TRUE(agrees(network, {{2, 3, 7, 6}, {4, 3, 3, 3}, {4}, {4}}));
  EXPECT_TRUE(agrees([](auto& in) { return at::conv1d(in[0], in[1]); }, {{2, 3, 9}, {4, 3, 2}}));
  const Tensor x = torch::ones({1, 3, 4, 4}, at::kCUDA);
  EXPECT_THAT(error_of([&] { at::conv2d(x, x.narrow(1, 0, 2)); }), HasSubstr("to have 2 channels"));
}

TEST(GpuOperators, ThePiecesOfSyncBatchNormMakeABatchNorm) {
  const Tensor x = torch::randn({6, 3, 5}, at::kCUDA).requires_grad_();
  const Tensor weight = torch::randn({3}, at::kCUDA).requires_grad_();
  const Tensor of_y = torch::randn_like(x);
  const Tensor running = torch::ones({4, 3}, at::kCUDA);
  const Tensor y =
      at::batch_norm(x, weight, weight.detach(), running[0], running[1], true, 0.1, 1e-5, false);
  const Tensors expected = torch::autograd::grad({y}, {x, weight}, {of_y});

  const at::NoGradGuard no_grad;
  const auto [mean_a, inverse_a] = at::batch_norm_stats(x.narrow(0, 0, 2), 1e-5);
  const auto [mean_b, inverse_b] = at::batch_norm_stats(x.narrow(0, 2, 4), 1e-5);
  const Tensor counts = torch::tensor({10.0, 20.0}, at::kCUDA);
  const auto [mean, inverse] = at::batch_norm_gather_stats_with_counts(
      x, at::stack({mean_a, mean_b}), at::stack({inverse_a, inverse_b}), running[2], running[3],
      0.1, 1e-5, counts);
  EXPECT_TRUE(close(running.narrow(0, 2, 2), running.narrow(0, 0, 2)));
  EXPECT_TRUE(close(at::batch_norm_elemt(x, weight, weight, mean, inverse, 1e-5), y));
  const auto [sum, centred, of_weight, of_bias] =
      at::batch_norm_backward_reduce(of_y, x, mean, inverse, weight, true, true, true);
  EXPECT_TRUE(close(of_weight, expected[1]));
  EXPECT_TRUE(close(at::batch_norm_backward_elemt(of_y, x, mean, inverse, weight, sum, centred,
                                                  counts.to(at::kInt)),
                    expected[0]));
}

TEST(GpuOperators, EmbeddingBagsInEachMode) {
  for (const int mode : {0, 1, 2}) {
    const Formula bags = [&](const Tensors& in) {
      const auto numbers = [&](at::IntArrayRef list) {
        return torch::tensor(list).to(in[0].device());
      };
      return std::get<0>(
          at::embedding_bag(in[0], numbers({1, 2, 4, 4, 3}), numbers({0, 2, 2}), false, mode));
    };
    EXPECT_TRUE(agrees(bags, {{5, 3}})) << mode;
  }
}

TEST(GpuOperators, RecurrentLayers) {
  const auto through = [](auto layer) -> Formula {
    return [layer](const Tensors& in) mutable {
      layer->to(in[0].device());
      return std::get<0>(layer->forward(in[0]));
    };
  };
  EXPECT_TRUE(agrees(through(torch::nn::LSTM(3, 5)), {{4, 2, 3}}));
  EXPECT_TRUE(agrees(through(torch::nn::GRU(3, 5)), {{4, 2, 3}}));
}

Tensor fused_attention(int kernel, const Tensors& in, double dropout) {
  if (kernel == 0) {
    return std::get<0>(at::_scaled_dot_product_flash_attention(in[0], in[1], in[2], dropout, true));
  }
  if (kernel == 1) {
    return std::get<0>(
        at::_scaled_dot_product_efficient_attention(in[0], in[1], in[2], {}, true, dropout, true));
  }
  return std::get<0>(
      at::_scaled_dot_product_cudnn_attention(in[0], in[1], in[2], {}, true, dropout, true));
}

TEST(GpuOperators, EachKernelOfAttention) {
  const Formula plain = [](const Tensors& in) {
    return at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0, true);
  };
  for (const int kernel : {0, 1, 2}) {
    EXPECT_TRUE(agrees([&](const Tensors& in) { return fused_attention(kernel, in, 0); },
                       Shapes(3, {2, 2, 9, 16}), at::kHalf, plain))
        << kernel;
    // The output is linear in v, so this holds only if backward drops what forward dropped.
    const Tensor v =
        torch::rand({1, 2, 16, 16}, at::dtype(at::kHalf).device(at::kCUDA)).requires_grad_();
    const Tensor y = fused_attention(kernel, {v.detach(), v.detach(), v}, 0.5);
    EXPECT_FALSE(close(y, fused_attention(kernel, {v, v, v}, 0.5), 0.1)) << kernel;
    const Tensor of_v = torch::autograd::grad({y}, {v}, {at::ones_like(y)})[0];
    EXPECT_TRUE(close((of_v * v).sum(2, false, at::kFloat), y.sum(2, false, at::kFloat), 5e-3))
        << kernel;
  }
  const Formula masked = [](const Tensors& in) {
    return at::scaled_dot_product_attention(in[0], in[1], in[2], in[3]);
  };
  EXPECT_TRUE(agrees(masked, Shapes(4, {2, 2, 16, 16})));
}

TEST(GpuOperators, RandomNumbersFollowTheGpusGeneratorAlone) {
  const Tensor ones = torch::ones({4000}, at::kCUDA);
  const auto draw = [&] { return at::dropout(ones, 0.25, true) + at::rand_like(ones) / 100; };
  torch::manual_seed(1);
  const Tensor first = draw();
  const Tensor on_cpu = torch::rand({3});
  EXPECT_FALSE(draw().equal(first));
  EXPECT_NEAR(first.mean().item<double>(), 1.005, 0.04);
  torch::manual_seed(1);
  EXPECT_TRUE(torch::rand({3}).equal(on_cpu));
  EXPECT_TRUE(draw().equal(first));
  // This one reads its argument on the host before it draws.
  EXPECT_FALSE(at::normal(0, ones).equal(at::normal(0, ones)));
}

}  // namespace
}  // namespace lockstep::test
