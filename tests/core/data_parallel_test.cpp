// One loop, run on `DataParallel` and on the plain model, ends the same.
#include <torch/jit.h>

#include "support/loops.h"

namespace lockstep::test {
namespace {

using Forward = std::function<Tensor(const Tensor&)>;

struct WholeBatches : EachSharding {
  /// Runs `backward` on batches that are even, uneven, smaller than the group and of one row.
  void train(const std::function<void(const Forward&, const Tensor&)>& backward) {
    SGD ours(parallel, twins.ours->parameters(), telling_sgd());
    torch::optim::SGD alone(twins.alone->parameters(), telling_sgd());
    for (const int64_t rows : {6, 7, 2, 1, 3}) {
      const Tensor x = numbers({rows, 6}, rows);
      ours.zero_grad();
      backward([&](const Tensor& batch) { return parallel(batch); }, x.clone());
      ours.step();
      alone.zero_grad();
      backward([&](const Tensor& batch) { return twins.alone->forward(batch); }, x.clone());
      alone.step();
    }
    EXPECT_TRUE(twins.same_weights(1e-4));
    parallel.check_replicas();
  }

  Twins<Classifier> twins;
  DataParallel<Classifier> parallel{group(), twins.ours, small_buckets(GetParam())};
};
INSTANTIATE_TEST_SUITE_P(DataParallel, WholeBatches, all_shardings());

TEST_P(WholeBatches, GiveOneProcesssOutputsAndGradientsForAnyLoss) {
  std::vector<Tensor> seen;
  train([&](const Forward& forward, const Tensor& x) {
    const Tensor logits = forward(x.requires_grad_());
    (pair_loss(logits) + logits.square().sum() / 10).backward();
    seen.insert(seen.end(), {logits, x.grad()});
  });
  for (size_t index = 0; index < seen.size(); index += 4) {
    EXPECT_TRUE(close(seen[index], seen[index + 2], 1e-4));
    EXPECT_TRUE(close(seen[index + 1], seen[index + 3], 1e-4));
  }
}

TEST_P(WholeBatches, AccumulateWithoutNoSyncAndWithRecomputation) {
  checkpoint_activations(*twins.ours);
  train([](const Forward& forward, const Tensor& x) {
    for (const Tensor& part : x.split(4)) pair_loss(forward(part)).backward();
  });
}

TEST_P(WholeBatches, CanBeDifferentiatedTwice) {
  train([](const Forward& forward, const Tensor& x) {
    const Tensor loss = pair_loss(forward(x.requires_grad_()));
    const Tensor slope = torch::autograd::grad({loss}, {x}, {}, true, true)[0];
    (loss + slope.cumsum(0).square().mean()).backward();
  });
}

TEST(DataParallel, EachRankComputesOnlyItsRows) {
  torch::nn::Linear model(6, 3);
  model->to(group().device());
  const DataParallel parallel(group(), model);
  const Tensor x = numbers({7, 6}, 0);
  const Tensor all = parallel.run(
      [&](const Tensor& mine) {
        EXPECT_TRUE(mine.equal(own(x)));
        return model(mine);
      },
      x);
  EXPECT_TRUE(close(all, model(x)));
}

TEST(DataParallel, GradGivesOneProcesssGradientOfAParameter) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  const Tensor x = numbers({7, 6}, 0);
  const auto penalize = [](Classifier& model, const Tensor& logits) {
    // The weight is also used on the whole batch.
    const Tensor loss = pair_loss(logits) + model.stem->weight.square().sum();
    const Tensor slope = torch::autograd::grad({loss}, {model.stem->weight}, {}, true, true)[0];
    slope.square().sum().backward();
    return slope;
  };
  EXPECT_TRUE(close(penalize(*twins.ours, parallel(x)),
                    penalize(*twins.alone, twins.alone->forward(x)), 1e-4));
  EXPECT_TRUE(twins.same_gradients(1e-3));
}

TEST(DataParallel, OneFeedsAnotherBetweenLayersThatAreNotAttached) {
  Twins<Classifier> encoders;
  Twins<torch::nn::LinearImpl> decoders(3, 4);
  const DataParallel encoder(group(), encoders.ours, small_buckets());
  const DataParallel decoder(group(), *decoders.ours);
  const Tensor x = numbers({7, 6}, 0);
  std::vector<Tensor> gradients;
  for (const bool is_parallel : {true, false}) {
    const Tensor before = numbers({6, 6}, 1).requires_grad_();
    const Tensor after = numbers({4, 2}, 2).requires_grad_();
    const Tensor y =
        is_parallel ? decoder(encoder(x.mm(before)).softmax(0))
                    : decoders.alone->forward(encoders.alone->forward(x.mm(before)).softmax(0));
    pair_loss(y.mm(after)).backward();
    gradients.push_back(torch::cat({before.grad().flatten(), after.grad().flatten()}));
  }
  EXPECT_TRUE(close(gradients[0], gradients[1], 1e-4));
  EXPECT_TRUE(encoders.same_gradients(1e-4));
  EXPECT_TRUE(decoders.same_gradients(1e-4));
}

struct Recurrent : torch::nn::Module {
  using State = std::optional<Tensor>;

  /// The batch is in dimension 1, and `gain` is the same for all rows.
  std::tuple<Tensor, std::map<std::string, Tensor>> forward(const Tensor& x, State& state,
                                                            const Tensor& gain, double shift) {
    const auto [output, next] = gru(x * gain + shift, state.value_or(Tensor()));
    state = next.detach();
    return {output, {{"signs", output.gt(0)}, {"bias", gru->all_weights()[2].exp()}}};
  }

  torch::nn::GRU gru = register_module("gru", torch::nn::GRU(6, 4));
};

TEST(DataParallel, TakesADimSharedInputsNestedOutputsAndAStateByReference) {
  Twins<Recurrent> twins;
  const DataParallel parallel(group(), twins.ours, {.dim = 1});
  Recurrent::State our_state;
  Recurrent::State its_state;
  const Tensor our_gain = numbers({6}, 9).requires_grad_();
  const Tensor its_gain = numbers({6}, 9).requires_grad_();
  for (int step = 0; step < 2; ++step) {
    const Tensor x = numbers({5, 7, 6}, step);
    auto [ours, our_extras] = parallel(x, our_state, our_gain, 0.5);
    auto [its, its_extras] = twins.alone->forward(x, its_state, its_gain, 0.5);
    (pair_loss(ours.view({35, 4})) * our_extras["bias"].sum()).backward();
    (pair_loss(its.reshape({35, 4})) * its_extras["bias"].sum()).backward();
    EXPECT_TRUE(our_extras["signs"].equal(its_extras["signs"]));
    EXPECT_TRUE(close(*our_state, *its_state));
  }
  EXPECT_TRUE(close(our_gain.grad(), its_gain.grad(), 1e-4));
  EXPECT_TRUE(twins.same_gradients(1e-4));
}

TEST(DataParallel, RunsOtherMethodsAndPassesOnEditsInPlace) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  const Tensor x = numbers({7, 6}, 0);
  EXPECT_TRUE(close(parallel.run(&Classifier::features, x), twins.alone->features(x), 1e-4));
  const Tensor edited = x.clone();
  const Tensor entries = parallel.run(
      [&](const Tensor& rows) { return twins.ours->stem(rows.relu_()).view({-1, 5}); }, edited);
  EXPECT_TRUE(edited.equal(x.relu()));
  EXPECT_TRUE(close(entries, twins.alone->stem(x.relu()).view({28, 5})));
}

TEST(DataParallel, ASharedTensorStaysWholeWhenATailHasItsSize) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  const Tensor prototypes = numbers({6, 20}, 0);
  const auto forward = [](Classifier& model, const Tensor& x, const Tensor& shared) {
    return std::tuple(model.stem(x).mm(shared.t()).logsumexp(1), model.head->bias,
                      model.head->bias.exp());
  };
  for (const int64_t rows : {7 * ranks(), 6, 3 * ranks(), 1}) {
    const Tensor x = numbers({rows, 6}, rows);
    const auto ours = parallel.run(std::bind_front(forward, std::ref(*twins.ours)), x, prototypes);
    const auto its = forward(*twins.alone, x, prototypes);
    EXPECT_TRUE(close(std::get<0>(ours), std::get<0>(its)));
    EXPECT_TRUE(close(std::get<1>(ours), std::get<1>(its)));
    EXPECT_TRUE(close(std::get<2>(ours), std::get<2>(its)));
  }
}

TEST(DataParallel, JoinsSqueezedOutputsOfSingleRows) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  const auto forward = [](Classifier& model, const Tensor& x) {
    const Tensor features = model.stem(x);
    return std::tuple(features.narrow(1, 0, 1).squeeze(), features.unsqueeze(1).squeeze(),
                      model.head->bias.sum());
  };
  const auto loss_of = [](const auto& outputs) {
    const auto& [scores, features, shared] = outputs;
    return (scores.matmul(features) * shared).square().mean();
  };
  for (int64_t rows = 2; rows <= 2 * ranks(); ++rows) {
    const Tensor x = numbers({rows, 6}, rows);
    const Tensor ours = loss_of(parallel.run(std::bind_front(forward, std::ref(*twins.ours)), x));
    const Tensor its = loss_of(forward(*twins.alone, x));
    EXPECT_TRUE(close(ours, its));
    ours.backward();
    its.backward();
    EXPECT_TRUE(close(twins.ours->stem->weight.grad(), twins.alone->stem->weight.grad()));
  }
}

TEST(DataParallel, ComputesABatchWholeIfAListHasAnEntryForEachRow) {
  const DataParallel parallel(group(), Twins<Classifier>::make(0));
  const CapturedLog log;
  const auto scale = [](const Tensor& x, const std::vector<int64_t>& gains) {
    return x * torch::tensor(gains).narrow(0, 0, x.size(0)).to(x.device());
  };
  const Tensor x = numbers({4}, 0);
  const std::vector<int64_t> gains{1, 2, 3, 4};
  EXPECT_TRUE(close(parallel.run(scale, x, gains), scale(x, gains)));
  EXPECT_EQ(log.count("Pass a tensor in its place"), rank() == 0 && ranks() > 1);
}

TEST(DataParallel, LearnsThroughAnInnerStepOnWeightsThatAreArguments) {
  Twins<torch::nn::LinearImpl> twins(6, 3);
  const DataParallel parallel(group(), twins.ours);
  const auto forward = [](const Tensor& x, const Tensor& weight) {
    return x.mm(weight.t()).tanh();
  };
  const auto meta_step = [](const Tensor& weight, const auto& run) {
    const Tensor inner = pair_loss(run(numbers({7, 6}, 0), weight));
    const Tensor adapted = weight - torch::autograd::grad({inner}, {weight}, {}, true, true)[0];
    pair_loss(run(numbers({7, 6}, 1), adapted)).backward();
  };
  meta_step(twins.ours->weight,
            [&](const Tensor& x, const Tensor& w) { return parallel.run(forward, x, w); });
  meta_step(twins.alone->weight, forward);
  EXPECT_TRUE(twins.same_gradients(1e-4));
}

TEST(DataParallel, JoinsSeveralNoisyEntriesForEachRow) {
  const DataParallel parallel(group(), Twins<Classifier>::make(0));
  const auto sample = [](const Tensor& x) {
    const Tensor means = x.repeat_interleave(5, 0);
    return means + torch::rand_like(means);
  };
  const Tensor x = numbers({7, 6}, 0);
  EXPECT_TRUE(close(parallel.run(sample, x), x.repeat_interleave(5, 0) + 0.5, 0, 0.501));
}

TEST(DataParallel, CombinesALossFromTheModelAsItIsTold) {
  for (const Scalars scalars : {Scalars::mean, Scalars::sum}) {
    Twins<Classifier> twins;
    const DataParallel parallel(group(), twins.ours, {.scalars = scalars});
    const auto loss_of = [&](Classifier& model, const Tensor& x) {
      return scalars == Scalars::mean ? model.forward(x).square().mean()
                                      : model.forward(x).square().sum();
    };
    for (const int64_t rows : {7, 1}) {
      const Tensor x = numbers({rows, 6}, rows);
      const Tensor ours = parallel.run(std::bind_front(loss_of, std::ref(*twins.ours)), x);
      const Tensor its = loss_of(*twins.alone, x);
      EXPECT_TRUE(close(ours, its, 1e-4));
      for (const Tensor& loss : {ours, its}) loss.sqrt().backward();
    }
    EXPECT_TRUE(twins.same_gradients(1e-4));
  }
}

TEST(DataParallel, AStatisticInsideForwardCanSpanTheBatch) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  for (const int64_t rows : {7, 1}) {
    const Tensor x = numbers({rows, 6}, rows);
    const auto centered = [&](const Tensor& mine) {
      const Tensor y = twins.ours->stem(mine);
      return y * sum_with_gradient(group(), y.sum(0)).tanh() +
             gather_with_gradient(group(), y).sum(0);
    };
    parallel.run(centered, x).square().mean().backward();
    const Tensor y = twins.alone->stem(x);
    (y * y.sum(0).tanh() + y.sum(0)).square().mean().backward();
  }
  EXPECT_TRUE(twins.same_gradients(1e-4));
}

TEST(DataParallel, ACallOfTheModelItselfIsOneRanksAffair) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  if (rank() > 0) return;
  const Tensor x = numbers({4, 6}, 0);
  EXPECT_TRUE(close(twins.ours->forward(x), twins.alone->forward(x)));
  EXPECT_TRUE(close(twins.ours->first->norm->running_var, twins.alone->first->norm->running_var));
}

TEST(DataParallel, GetsStockBatchNormPastSharesOfOneRow) {
  for (const bool tracks : {true, false}) {
    Twins<torch::nn::BatchNorm1dImpl> twins(
        torch::nn::BatchNorm1dOptions(6).track_running_stats(tracks));
    const DataParallel parallel(group(), twins.ours);
    const Tensor x = numbers({ranks() + 1, 6}, 0);
    const c10::InferenceMode inference;
    EXPECT_TRUE(close(parallel(x.clone()), twins.alone->forward(x), 1e-3));
    EXPECT_THAT(error_of([&] { parallel(x.slice(0, 0, 1)); }),
                HasSubstr("more than 1 value per channel"));
  }
}

TEST(DataParallel, FollowsAutocast) {
  Twins<Classifier> twins;
  const DataParallel parallel(group(), twins.ours);
  const Tensor x = numbers({7, 6}, 0);
  std::vector<Tensor> outputs;
  {
    const Autocast autocast(group().device(), at::kBFloat16);
    outputs = {parallel(x), twins.alone->forward(x)};
  }
  EXPECT_EQ(outputs[0].scalar_type(), at::kBFloat16);
  for (const Tensor& output : outputs) pair_loss(output.to(at::kFloat)).backward();
  EXPECT_TRUE(twins.same_gradients(5e-2));
}

TEST(DataParallel, RunsTheMethodsOfAScript) {
  const auto make = [](int seed) {
    torch::jit::Module script("Script");
    script.register_parameter("weight", numbers({6, 3}, seed).requires_grad_(), false);
    script.define(R"(
      def forward(self, x):
          return x.mm(self.weight).tanh()
      def both(self, xs: List[Tensor], power: int):
          return self.forward(xs[0]), {"second": self.forward(xs[1]) ** power}
    )");
    return script;
  };
  const torch::jit::Module ours = make(rank());
  torch::jit::Module alone = make(0);
  const DataParallel parallel(group(), ours);
  const Tensor x = numbers({7, 6}, 5);
  const auto loss_of = [](const Tensor& first, const auto& both) {
    const Tensor second = both->elements()[1].toGenericDict().at("second").toTensor();
    return pair_loss(first + both->elements()[0].toTensor() * second);
  };
  const std::vector<Tensor> views{x.flip(0), x * 2};
  loss_of(parallel(x), parallel.run("both", views, 2).toTuple()).backward();
  loss_of(alone.forward({x}).toTensor(), alone.run_method("both", views, 2).toTuple()).backward();
  EXPECT_TRUE(close(ours.attr("weight").toTensor().grad(), alone.attr("weight").toTensor().grad()));
  EXPECT_TRUE(close(parallel({x}).toTensor(), alone.forward({x}).toTensor()));
}

TEST(DataParallel, ThePortCheckFindsAModelThatMixesRows) {
  const auto model = Twins<Classifier>::make(0);
  DataParallel parallel(group(), model);
  const Tensor x = numbers({7, 6}, 0);
  check_port(parallel, 7, [&](Share share) { pair_loss(parallel(rows(x, share))).backward(); });
  if (ranks() == 1) return;
  const auto mixes = [&](Share share) {
    const auto forward = [&](const Tensor& mine) { return model->forward(mine.cumsum(0)); };
    pair_loss(parallel.run(forward, rows(x, share))).backward();
  };
  EXPECT_THAT(error_of([&] { check_port(parallel, 7, mixes); }), HasSubstr("differs by"));
}

}  // namespace
}  // namespace lockstep::test
