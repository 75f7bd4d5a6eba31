// A graphed model against its twin, which runs on the same device with the same random numbers.
#include <lockstep/models/dropout.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

using Tensors = nn::Block::Tensors;

struct Noisy : nn::Module, nn::Block {
  Tensor forward(const Tensor& x) {
    ++calls;
    return run({x}, [this](const Tensors& in) {
      const Tensor hidden = torch::dropout(norm(first(in[0])), 0.5, is_training());
      const Tensor y = last(models::dropout(hidden, 0.2, is_training()).tanh());
      const Autocast in_fp32(y.device(), at::kFloat);
      return y.to(at::kFloat).mm(mixing);
    });
  }

  nn::Linear first = register_module("first", nn::Linear(8, 16));
  nn::BatchNorm norm = register_module("norm", nn::BatchNorm(16));
  nn::Linear unused = register_module("unused", nn::Linear(3, 3));
  nn::Linear last = register_module("last", nn::Linear(16, 8));
  Tensor mixing = register_parameter("mixing", torch::randn({8, 8}) / 8);
  int calls = 0;
};

std::shared_ptr<Noisy> make_noisy() {
  torch::manual_seed(0);
  const auto model = std::make_shared<Noisy>();
  model->to(group().device());
  return model;
}

Tensor samples(int64_t count) { return torch::randn({count, 8}).to(group().device()); }

struct Job {
  explicit Job(bool graphed, Sharding sharding = Sharding::none)
      : ddp(group(), *model, {.sharding = sharding, .sync_batch_norm = false}),
        optimizer(ddp, model->parameters(), 0.1),
        forward([this](const Tensors& in) { return model->forward(in[0]); }) {
    if (graphed) forward = make_graphed_callable(group(), *model, forward);
  }

  Tensor result_for(const Tensor& x) const {
    const Autocast autocast(x.device(), precision);
    return forward({x});
  }
  void backward(const Tensor& x) {
    // The last loss keeps its graph alive, as it does in many a loop.
    loss = seen.emplace_back(result_for(x)).square().sum();
    ddp.backward(loss, x.size(0));
  }
  void steps(int count, int64_t size = 6) {
    for (int step = 0; step < count; ++step) {
      optimizer.zero_grad();
      backward(samples(size));
      optimizer.step();
    }
  }

  std::shared_ptr<Noisy> model = make_noisy();
  DistributedDataParallel ddp;
  SGD optimizer;
  nn::Block::Body forward;
  at::ScalarType precision = at::kFloat;
  Tensor loss;
  /// Every result, and whatever else a loop wants compared.
  Tensors seen;
};

// `calls` is how often the graphed model's host code runs on a GPU.
void expect_as_without(int calls, const std::function<void(Job&)>& loop,
                       Sharding sharding = Sharding::none) {
  std::vector<Tensors> seen;
  for (const bool graphed : {false, true}) {
    Job job(graphed, sharding);
    torch::manual_seed(1 + rank());
    loop(job);
    for (const Tensors& state : {job.model->parameters(), job.model->buffers()})
      job.seen.insert(job.seen.end(), state.begin(), state.end());
    seen.push_back(job.seen);
    if (graphed && group().device().is_cuda()) {
      EXPECT_EQ(job.model->calls, calls);
    }
  }
  ASSERT_EQ(seen[1].size(), seen[0].size());
  for (size_t index = 0; index < seen[0].size(); ++index)
    EXPECT_TRUE(close(seen[1][index], seen[0][index], /*tolerance=*/0)) << index;
}

TEST(CudaGraphs, ReplaysHaveTheBitsOfPlainSteps) {
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer}) {
    for (const auto precision : {at::kFloat, at::kBFloat16}) {
      const auto loop = [&](Job& job) {
        job.precision = precision;
        job.steps(7);
        job.seen.push_back(job.model->unused->weight.grad());
      };
      expect_as_without(/*calls=*/3, loop, sharding);
    }
  }
}

TEST(CudaGraphs, AReplayTakesTheRowsSeedsOfItsOwnCall) {
  expect_as_without(/*calls=*/3, [](Job& job) {
    for (int64_t step = 0; step < 6; ++step) {
      const nn::RowSeeds seeds(torch::arange(6) + (6 * step));
      job.steps(1);
      job.seen.push_back(models::keep_mask({6, 20}, 0.5, group().device()));
    }
  });
}

TEST(CudaGraphs, GradientsAccumulateAndReachInputsAndHooks) {
  expect_as_without(/*calls=*/3, [](Job& job) {
    job.model->last->bias.register_hook([](const Tensor& gradient) { return 2 * gradient; });
    for (int step = 0; step < 3; ++step) {
      job.optimizer.zero_grad();
      for (int part = 0; part < 3; ++part) {
        const Scope local = part < 2 ? job.ddp.no_sync() : nullptr;
        const Tensor x = samples(6).requires_grad_();
        job.backward(x);
        job.seen.push_back(x.grad());
      }
      job.optimizer.step();
    }
  });
}

TEST(CudaGraphs, AGradientOutlivesTheNextReplay) {
  const auto model = make_noisy();
  const auto forward = make_graphed_callable(
      group(), *model, [&](const Tensors& in) { return model->last(model->first(in[0])); });
  const Tensor x = samples(6);
  for (int step = 1; step <= 6; ++step) {
    if (step == 4) model->zero_grad();
    (forward({x}).sum() * step).backward();
  }
  EXPECT_TRUE(close(model->last->bias.grad(), torch::full({8}, 6 * (4 + 5 + 6))));
}

TEST(CudaGraphs, ACallThatDiffersRunsTheModel) {
  const std::vector<std::function<void(Job&)>> changes{
      [](Job& job) { job.steps(1, /*size=*/4); },
      [](Job& job) { job.model->norm->eval(); },
      [](Job& job) { job.model->first->weight.set_requires_grad(false); },
      [](Job& job) { job.model->norm->running_mean.set_data(samples(2).flatten()); },
      [](Job& job) { job.precision = at::kBFloat16; },
      [](Job& job) {
        const torch::NoGradGuard no_grad;
        job.seen.push_back(job.forward({samples(6)}));
      }};
  const std::array makes_a_call{true, false, false, false, false, true};
  for (size_t index = 0; index < changes.size(); ++index) {
    SCOPED_TRACE(index);
    // Graphs that were replayed only twice double the calls before the next capture.
    expect_as_without(3 + makes_a_call.at(index) + 5, [&](Job& job) {
      job.steps(4);
      changes[index](job);
      job.steps(7);
    });
  }
}

TEST(CudaGraphs, TwoForwardsMayShareABackward) {
  expect_as_without(/*calls=*/4, [](Job& job) {
    job.steps(3);
    job.optimizer.zero_grad();
    const Tensor first = job.forward({samples(6)});
    job.ddp.backward((first * job.forward({samples(6)})).sum(), 6);
    job.optimizer.step();
  });
}

// cuDNN tunes its backward at the first run, which must not be a capture.
TEST(CudaGraphs, NothingIsCapturedBeforeABackward) {
  expect_as_without(/*calls=*/6, [](Job& job) {
    for (int call = 0; call < 4; ++call) job.seen.push_back(job.forward({samples(6)}));
    job.steps(5);
  });
}

// A forward without rows is not checked for what it does on the host.
TEST(CudaGraphs, AnEmptyShareIsNeverCaptured) {
  expect_as_without(/*calls=*/5, [](Job& job) {
    job.model->eval();
    job.steps(5, /*size=*/0);
  });
}

// Each has its own memory, cuBLAS's workspace included.
TEST(CudaGraphs, OneMayFeedAnother) {
  std::vector<Tensor> gradients;
  for (const bool graphed : {false, true}) {
    const std::array models{make_noisy(), make_noisy()};
    std::vector<nn::Block::Body> forwards;
    for (const auto& model : models) {
      const nn::Block::Body plain = [model](const Tensors& in) { return model->forward(in[0]); };
      forwards.push_back(graphed ? make_graphed_callable(group(), *model, plain) : plain);
    }
    for (int step = 0; step < 5; ++step)
      forwards[1]({forwards[0]({samples(6)})}).square().sum().backward();
    gradients.push_back(models[0]->first->weight.grad());
  }
  EXPECT_TRUE(close(gradients[1], gradients[0], /*tolerance=*/0));
}

// The calls of some ranks are never alike, so only the others capture.
TEST(CudaGraphs, EachRankDecidesForItself) {
  expect_as_without(rank() == 0 ? 3 : 6, [](Job& job) {
    for (int step = 0; step < 6; ++step) job.steps(1, rank() == 0 ? 6 : 2 + step);
  });
}

TEST(CudaGraphs, WhatAReplayWouldGetWrongIsRefused) {
  if (group().device().is_cpu()) GTEST_SKIP() << "a CPU captures nothing";
  const auto error_with = [](const std::function<Tensor(Noisy&, const Tensor&)>& body,
                             bool retains = false) {
    const auto model = make_noisy();
    const auto forward = make_graphed_callable(
        group(), *model, [&](const Tensors& in) { return body(*model, in[0]); });
    return error_of([&] {
      for (int step = 0; step < 3; ++step) forward({samples(6)}).sum().backward({}, retains);
    });
  };
  const Tensor outside = samples(1).requires_grad_();
  EXPECT_THAT(error_with([&](Noisy& net, const Tensor& x) { return net.forward(x) * outside; }),
              HasSubstr("neither an input nor in the model"));
  EXPECT_THAT(error_with([](Noisy& net, const Tensor& x) {
                return net.forward(x) * torch::rand({}).item<double>();
              }),
              HasSubstr("random numbers on the CPU"));
  EXPECT_THAT(error_with([](Noisy& net, const Tensor& x) {
                group().barrier();
                return net.forward(x);
              }),
              HasSubstr("a collective"));
  EXPECT_THAT(error_with([](Noisy& net, const Tensor& x) {
                checkpoint_activations(net);
                return net.forward(x);
              }),
              HasSubstr("activation checkpointing cannot be part"));
  EXPECT_THAT(error_with([](Noisy& net, const Tensor& x) {
                return net.forward(x) *
                       torch::ones({8}).pin_memory().to(x.options(), /*non_blocking=*/true);
              }),
              HasSubstr("from the CPU to the GPU"));
  EXPECT_THAT(error_with([](Noisy& net, const Tensor& x) {
                net.norm->running_mean.set_data(net.norm->running_mean / 2);
                return net.forward(x);
              }),
              HasSubstr("replaces a buffer"));
  EXPECT_THAT(error_with(&Noisy::forward, /*retains=*/true), HasSubstr("retain_graph"));
  EXPECT_EQ(error_with(&Noisy::forward), "nothing was thrown");
}

}  // namespace
}  // namespace lockstep::test
