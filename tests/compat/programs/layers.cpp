// The layers, modules of a user's own, and models that are built without storage.
#include <lockstep/core/sync_batch_norm.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/module.h>

#include "net.h"

namespace compat {
namespace {

struct DoubledLinear : nn::LinearImpl, nn::Block {
  using LinearImpl::LinearImpl;

  Tensor twice(const Tensor& x) {
    const Body body = [this](const Tensors& in) { return 2 * forward(in[0]); };
    return run({x}, body);
  }
};

struct Declared : nn::Module {
  Declared() {
    const nn::Init counting = [](Tensor& values, const at::Generator& /*generator*/) {
      values.copy_(at::arange(values.numel()).view(values.sizes()));
    };
    declare("own", {2, 3, 2, 2}, counting, at::MemoryFormat::ChannelsLast);
    declare("constant", {3}, nn::constant(1.5));
    declare("uniform", {10000}, nn::uniform(3));
    declare("normal", {10000}, nn::normal(2));
  }
};

void check_linear() {
  const Tensor x = pattern({3, 4});
  nn::Linear linear(4, 2);
  const Tensor y = at::linear(x, linear->weight, linear->bias);
  expect_close(linear->forward(x), y);
  linear->adapter = [](const Tensor& input) { return input.narrow(1, 0, 2); };
  expect_close(linear(x), y + x.narrow(1, 0, 2));

  DoubledLinear doubled(4, 1, {.bias = false, .init = nn::constant(1)});
  expect(!doubled.bias.defined());
  expect_close(doubled.twice(x), 2 * x.sum(1, true));
  doubled.product = [](const Tensor& input, const Tensor& weight, const Tensor& /*bias*/) {
    return -at::linear(input, weight);
  };
  expect_close(doubled.twice(x), -2 * x.sum(1, true));
}

void check_norm_and_convolution() {
  const Tensor x = pattern({2, 4, 5, 5});
  nn::LayerNorm norm(5);
  expect_close(norm(x), at::layer_norm(x, {5}, norm->weight, norm->bias));
  expect_close(nn::LayerNormImpl(5, 0.5).forward(x), at::layer_norm(x, {5}, {}, {}, 0.5));

  nn::Conv2d plain(4, 2, nn::Conv2dOptions{});
  expect_close(plain(x), at::conv2d(x, plain->weight, plain->bias));
  nn::Conv2dImpl grouped(4, 2,
                         {2, 3, 1, 2, false, at::MemoryFormat::ChannelsLast, nn::constant(1)});
  expect(grouped.weight.is_contiguous(at::MemoryFormat::ChannelsLast));
  expect_close(grouped.forward(x), at::conv2d(x, at::ones({2, 2, 2, 2}), {}, 3, 1, 1, 2));
}

void check_batch_norm(const ProcessGroup& group) {
  nn::BatchNormImpl alone(4);
  expect(alone.eps == 1e-5 && alone.momentum == 0.1);
  expect_close(alone.forward(rows(0)), torch::nn::BatchNorm1d(4)(rows(0)));

  nn::BatchNorm ours(4, 0.01, 0.3);
  torch::nn::BatchNorm1d theirs(torch::nn::BatchNormOptions(4).eps(0.01).momentum(0.3));
  torch::nn::Sequential model(ours);
  lockstep::synchronize_batch_norm(group, *model);
  DistributedDataParallel ddp(group, *model);
  const lockstep::Share share = own_share(group);
  const Tensor part = model->forward(rows(0, share));
  const Tensor whole = theirs(rows(0));
  ddp.backward(loss_sum(part), share.size);
  (loss_sum(whole) / kRows).backward();
  expect_close(part, whole.narrow(0, share.begin, share.size));
  expect_close(ours->weight.grad(), theirs->weight.grad());
  expect_close(ours->bias.grad(), theirs->bias.grad());
  expect_close(ours->running_mean, theirs->running_mean);
  expect_close(ours->running_var, theirs->running_var);
  expect(ours->num_batches_tracked.item<int64_t>() == 1);
}

void expect_initial_values(const Declared& model, Line line = Line::current()) {
  const auto parameters = model.named_parameters();
  expect(parameters["own"].is_contiguous(at::MemoryFormat::ChannelsLast), line);
  expect_close(parameters["own"].flatten(), at::arange(24), 0, line);
  expect_close(parameters["constant"], at::full({3}, 1.5), 0, line);
  expect_close(parameters["uniform"].to(at::kFloat).min(), at::scalar_tensor(-3), 0.1, line);
  expect_close(parameters["normal"].to(at::kFloat).std(), at::scalar_tensor(2), 0.1, line);
}

void check_initialization() {
  const auto eager = std::make_shared<Declared>();
  expect_initial_values(*eager);
  const std::map<std::string, nn::Init>& initializers = eager->initializers();
  expect(initializers.size() == 4 && initializers.contains("normal"));

  std::optional<nn::WithoutStorage> without(std::in_place);
  const auto wide = std::make_shared<Declared>();
  without.emplace(at::kBFloat16);
  const auto narrow = std::make_shared<Declared>();
  without.reset();
  const nn::Weights weights = nn::seeded_weights(*wide, 3);
  nn::fill(*wide, weights);
  nn::fill(*narrow, weights, c10::kCPU);
  expect_initial_values(*wide);
  expect_initial_values(*narrow);
  expect(narrow->parameters()[0].scalar_type() == at::kBFloat16);
  expect(wide->named_parameters()["normal"].equal(nn::seeded_weights(*eager, 3)("normal")));
  expect(!weights("normal").equal(nn::seeded_weights(*eager, 4)("normal")));
}

// A cast works only if the library shares the class's type information with the program.
void check_casts() {
  const std::vector<std::shared_ptr<torch::nn::Module>> layers{
      nn::Linear(1, 1).ptr(), nn::LayerNorm(1).ptr(), nn::Conv2d(1, 1, nn::Conv2dOptions{}).ptr(),
      nn::BatchNorm(1).ptr(), std::make_shared<DoubledLinear>(1, 1)};
  for (size_t index = 0; index < layers.size(); ++index) {
    torch::nn::Module& layer = *layers[index];
    expect((layer.as<nn::Linear>() != nullptr) == (index == 0 || index == 4));
    expect((layer.as<nn::LayerNorm>() != nullptr) == (index == 1));
    expect((layer.as<nn::Conv2dImpl>() != nullptr) == (index == 2));
    expect((layer.as<nn::BatchNorm>() != nullptr) == (index == 3));
    expect((dynamic_cast<nn::Block*>(&layer) != nullptr) == (index == 4));
    expect(dynamic_cast<nn::Module*>(&layer) != nullptr);
  }

  static_assert(std::is_copy_constructible_v<nn::Block> && std::is_copy_assignable_v<nn::Block>);
  static_assert(std::has_virtual_destructor_v<nn::Block>);
}

}  // namespace

void check_layers(const ProcessGroup& group) {
  check_linear();
  check_norm_and_convolution();
  check_batch_norm(group);
  check_initialization();
  check_casts();
}

}  // namespace compat
