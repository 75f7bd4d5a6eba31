// What a port needs beyond the gradients: mean losses, losses over the whole batch, stock layers
// and TorchScript.
#include "support/twins.h"

namespace lockstep::test {
namespace {

class MeanLoss : public ::testing::TestWithParam<Sharding>, protected Twins<> {
 protected:
  DistributedDataParallel ddp_{group(), *ours, small_buckets(GetParam())};
  const Tensor x_ = numbers({7, 6}, 1);

  ::testing::AssertionResult same_after_a_step() {
    SGD(ddp_, ours->parameters(), 0.5).step();
    torch::optim::SGD(alone->parameters(), 0.5).step();
    return same_weights();
  }
};

INSTANTIATE_TEST_SUITE_P(Each, MeanLoss, ::testing::Values(Sharding::none, Sharding::optimizer));

// The mask leaves the last ranks a mean of 0 / 0, and the weights add up to less than 1.
TEST_P(MeanLoss, WithFractionalAndZeroWeightsOverMicroBatches) {
  const Tensor weights = torch::tensor({0.1, 0.02, 0.3, 0.05, 0.0, 0.0, 0.0}).to(group().device());
  const auto mean = [](Net& net, const Tensor& x, const Tensor& weight) {
    return (net.a(net.features(x)).square().sum(1) * weight).sum() / weight.sum();
  };
  Tensor found;
  for (const int half : {0, 1}) {
    const Scope local = half == 0 ? ddp_.no_sync() : nullptr;
    const Tensor weight = own(weights).tensor_split(2)[half];
    found = ddp_.backward_mean(mean(*ours, own(x_).tensor_split(2)[half], weight), weight.sum());
  }
  const Tensor expected = mean(*alone, x_, weights);
  expected.backward();
  EXPECT_TRUE(close(found, expected));
  EXPECT_TRUE(same_after_a_step());
}

TEST_P(MeanLoss, BesideARankThatIsIdleInTheOtherForm) {
  if (rank() == 0) {
    EXPECT_TRUE(close(ddp_.backward_mean(ours->loss_sum(x_) / 7, 7), alone->loss_sum(x_) / 7));
  } else {
    EXPECT_EQ(ddp_.backward({}, 0), 7);
  }
  (alone->loss_sum(x_) / 7).backward();
  EXPECT_TRUE(same_after_a_step());
}

TEST_P(MeanLoss, TwiceThroughARetainedGraph) {
  const Tensor loss = ours->loss_sum(own(x_)) / own(x_).size(0);
  {
    const Scope local = ddp_.no_sync();
    ddp_.backward_mean(loss, torch::tensor(own(x_).size(0)), /*retain_graph=*/true);
  }
  ddp_.backward_mean(3 * loss, torch::tensor(own(x_).size(0)));
  (2 * alone->loss_sum(x_) / 7).backward();
  EXPECT_TRUE(same_after_a_step());
}

TEST_P(MeanLoss, ASumMayHaveAFractionalCount) {
  const Tensor count = torch::tensor(own(x_).size(0) * 0.4);
  EXPECT_NEAR(ddp_.backward(ours->loss_sum(own(x_)), count), 2.8, 1e-6);
  (alone->loss_sum(x_) / 2.8).backward();
  EXPECT_TRUE(same_after_a_step());
  EXPECT_THAT(error_of([&] { ddp_.backward_mean(ours->loss_sum(x_), NAN); }),
              HasSubstr("ddp.backward_mean: the weight is nan"));
}

// With 2 rows on 3 ranks, the last has none.
void expect_one_process_gradients(const std::function<Tensor(Net&, const Tensor&, bool)>& loss) {
  for (const auto& [rows, form] : {std::pair{7, 0}, {2, 0}, {7, 1}, {2, 1}, {2, 2}}) {
    Twins<> twins;
    DistributedDataParallel ddp(group(), *twins.ours, small_buckets());
    const Tensor x = numbers({rows, 6}, 1);
    const int64_t own_rows = own(x).size(0);
    const Tensor whole = loss(*twins.ours, own(x), /*spread=*/true);
    if (form == 0) whole.backward();
    if (form == 1) ddp.backward_mean(whole, static_cast<double>(own_rows));
    if (form == 2) ddp.backward(whole * own_rows, own_rows);
    const Tensor expected = loss(*twins.alone, x, /*spread=*/false);
    expected.backward();
    EXPECT_TRUE(close(whole, expected));
    EXPECT_TRUE(twins.same_gradients(1e-4)) << rows << " rows, form " << form;
  }
}

TEST(WholeBatchLoss, Contrastive) {
  expect_one_process_gradients([](Net& net, const Tensor& x, bool spread) {
    Tensor rows = net.a(net.features(x));
    if (spread) rows = gather_with_gradient(group(), rows);
    return (rows.mm(rows.t()) * net.b->bias[0]).logsumexp(1).mean();
  });
}

TEST(WholeBatchLoss, DiceWithAPenaltyOnItsDerivative) {
  expect_one_process_gradients([](Net& net, const Tensor& x, bool spread) {
    const auto total = [&](const Tensor& sum) {
      return spread ? sum_with_gradient(group(), sum) : sum;
    };
    const Tensor input = x.detach().requires_grad_();
    const Tensor predicted = net.a(net.features(input)).softmax(1);
    const Tensor truth = x.slice(1, 0, 3) > 0;
    const Tensor dice =
        (2 * total((predicted * truth).sum(0)) / total((predicted + truth).sum(0))).mean();
    // Every rank adds its own loss's derivative, so each gets N times one process's.
    const Tensor slope =
        torch::autograd::grad({dice / (spread ? ranks() : 1)}, {input}, {}, true, true)[0];
    return 1 - dice + 10 * total(slope.square().sum());
  });
}

TEST(WholeBatchLoss, ARankMayPassRowsWithoutAGraph) {
  Twins<> twins;
  DistributedDataParallel ddp(group(), *twins.ours);
  const Tensor x = numbers({3, 6}, 1);
  const Tensor rows = rank() == 0 ? twins.ours->features(x) : x.new_zeros({0, 40});
  ddp.backward_mean(gather_with_gradient(group(), rows).var(), 1);
  twins.alone->features(x).var().backward();
  EXPECT_TRUE(twins.same_gradients());
}

struct StockNorms : torch::nn::Module {
  using Options = torch::nn::BatchNormOptions;

  Tensor loss_sum(const Tensor& x) {
    const Tensor volumes = volume(linear(x).view({-1, 2, 2, 1, 2})).tanh();
    const Tensor maps = plane(volumes.flatten(1, 2)).tanh();
    return head(line(maps.flatten(1))).square().sum();
  }

  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(6, 8));
  torch::nn::BatchNorm3d volume =
      register_module("volume", torch::nn::BatchNorm3d(Options(2).affine(false).momentum({})));
  torch::nn::BatchNorm2d plane =
      register_module("plane", torch::nn::BatchNorm2d(Options(4).track_running_stats(false)));
  torch::nn::BatchNorm1d line =
      register_module("line", torch::nn::BatchNorm1d(Options(8).eps(0.1)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(8, 2));
};

TEST(StockBatchNorm, EqualsOneProcessWithAnyOptionsAndSharesOfOneRowOrNone) {
  Twins<StockNorms> twins;
  DistributedDataParallel ddp(group(), *twins.ours, small_buckets());
  for (const int64_t rows : {7, 2, 3}) {
    const Tensor x = numbers({rows, 6}, rows);
    ddp.backward(twins.ours->loss_sum(own(x)), own(x).size(0));
    (twins.alone->loss_sum(x) / rows).backward();
    EXPECT_TRUE(twins.same_gradients(1e-4));
    EXPECT_TRUE(twins.same_weights());
    EXPECT_TRUE(twins.ours->line->is_training());
  }
  if (rank() > 0) return;
  // Neither a layer in eval mode nor a clone calls a collective.
  const Tensor x = numbers({4, 8}, 0);
  const auto clone =
      std::dynamic_pointer_cast<torch::nn::BatchNorm1dImpl>(twins.ours->line->clone());
  for (const auto& model : {twins.ours, twins.alone}) model->eval();
  EXPECT_TRUE(close(twins.ours->line(x), twins.alone->line(x), 1e-4));
  twins.alone->train();
  EXPECT_TRUE(close(clone->forward(x), twins.alone->line(x)));
}

TEST(StockBatchNorm, WithoutAnyTensorIsRefused) {
  torch::nn::Sequential model(torch::nn::BatchNorm1d(
      torch::nn::BatchNormOptions(2).affine(false).track_running_stats(false)));
  EXPECT_THAT(error_of([&] { synchronize_batch_norm(group(), *model); }),
              HasSubstr("BatchNorm \"0\" has neither weights nor running statistics"));
}

struct StockStack : torch::nn::Module {
  using Encoder = torch::nn::TransformerEncoderLayer;

  /// Unless `as_blocks`, it calls the stock modules' own forward.
  Tensor loss_sum(const Tensor& x, bool as_blocks) {
    const Tensor mask = torch::full({3, 3}, -1e4, x.device()).triu(1);
    const Tensor rows =
        as_blocks ? norm(stem->forward(x))
                  : norm->SequentialImpl::forward(stem[0]->as<torch::nn::Linear>()->forward(x));
    const Tensor steps = rows.view({-1, 3, 4}).transpose(0, 1);
    const auto [output, last] =
        as_blocks
            ? gru(encoder(steps, mask))
            : gru->GRUImpl::forward(encoder->TransformerEncoderLayerImpl::forward(steps, mask));
    return output.square().sum() + last.sum();
  }

  torch::nn::Sequential stem =
      register_module("stem", torch::nn::Sequential(nn::as_block(torch::nn::Linear(6, 12))));
  nn::AsBlock<torch::nn::Sequential> norm = register_module(
      "norm", nn::as_block(torch::nn::Sequential(torch::nn::BatchNorm1d(12), torch::nn::Tanh())));
  nn::AsBlock<Encoder> encoder = register_module(
      "encoder",
      nn::as_block(
          Encoder(torch::nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8).dropout(0))));
  nn::AsBlock<torch::nn::GRU> gru = register_module("gru", nn::as_block(torch::nn::GRU(4, 3)));
};

TEST(AsBlock, ShardsAndCheckpointsStockModulesUnderTheirOwnNames) {
  for (const bool recomputes : {false, true}) {
    Twins<StockStack> twins;
    EXPECT_THAT(twins.ours->named_parameters().keys(),
                ::testing::IsSupersetOf({"stem.0.weight", "norm.0.bias", "encoder.linear1.weight",
                                         "gru.weight_ih_l0"}));
    synchronize_batch_norm(group(), *twins.ours);
    checkpoint_activations(*twins.ours, recomputes);
    DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
    EXPECT_THAT(error_of([&] { twins.ours->encoder->linear1->weight.clone(); }),
                HasSubstr("fully sharded"));
    const Tensor x = numbers({7, 6}, 1);
    ddp.backward(twins.ours->loss_sum(own(x), true), own(x).size(0));
    SGD(ddp, twins.ours->parameters(), 0.5).step();
    (twins.alone->loss_sum(x, false) / 7).backward();
    torch::optim::SGD(twins.alone->parameters(), 0.5).step();
    EXPECT_TRUE(twins.same_weights(1e-4));
  }
}

// Odd ranks use only the second output, whose graph saves no weight. They too must enter the block.
struct TwoOutputs : torch::nn::Module, nn::Block {
  Tensors forward(const Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      return Tensors{first(in[0]).tanh(), in[0] + second->bias};
    });
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(6, 6));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(6, 6));
};

TEST(Block, MayHaveSeveralOutputsWhenShardedAndRecomputed) {
  for (const bool recomputes : {false, true}) {
    Twins<TwoOutputs> twins;
    checkpoint_activations(*twins.ours, recomputes);
    DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
    SGD ours(ddp, twins.ours->parameters(), 0.1);
    torch::optim::SGD alone(twins.alone->parameters(), 0.1);
    const auto loss_of = [](TwoOutputs& model, int rank) {
      return model.forward(numbers({3, 6}, rank))[rank % 2].square().mean();
    };
    loss_of(*twins.ours, rank()).backward();
    ours.step();
    for (int rank = 0; rank < ranks(); ++rank) (loss_of(*twins.alone, rank) / ranks()).backward();
    alone.step();
    EXPECT_TRUE(twins.same_weights());
  }
}

// Backward passes the second output on even ranks too, after the block has been recomputed.
struct ChainedOutputs : TwoOutputs {
  Tensors chained(const Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      const Tensor hidden = first(in[0]).tanh();
      return Tensors{second(hidden), hidden};
    });
  }
};

TEST(Block, IsGatheredOnceHoweverManyOfItsOutputsBackwardPasses) {
  Twins<ChainedOutputs> twins;
  checkpoint_activations(*twins.ours);
  DistributedDataParallel ddp(group(), *twins.ours, {.sharding = Sharding::full});
  const auto loss_of = [](ChainedOutputs& model, int rank) {
    const Autocast autocast(group().device(), at::kBFloat16);
    return model.chained(numbers({3, 6}, rank))[rank % 2].to(at::kFloat).square().mean();
  };
  loss_of(*twins.ours, rank()).backward();
  SGD(ddp, twins.ours->parameters(), 0.1).step();
  // Dividing the loss would round its gradients differently in bf16.
  for (int rank = 0; rank < ranks(); ++rank) loss_of(*twins.alone, rank).backward();
  torch::optim::SGD(twins.alone->parameters(), 0.1 / ranks()).step();
  EXPECT_TRUE(twins.same_weights());
}

TEST(AsBlock, StaysABlockInAClone) {
  const torch::nn::Sequential model(nn::as_block(torch::nn::Linear(2, 2)));
  const auto clone = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone());
  EXPECT_EQ(ModelView(*clone).blocks().size(), 1);
  EXPECT_TRUE(close(clone->forward(torch::ones(2)), model.ptr()->forward(torch::ones(2)), 0));
}

/// Scales its input by a state that each forward replaces.
torch::jit::Module scripted_model(int seed) {
  torch::jit::Module inner("Inner");
  inner.register_attribute("training", c10::BoolType::get(), true);
  inner.register_parameter("weight", numbers({6, 3}, seed).requires_grad_(), false);
  inner.register_buffer("state", numbers({3}, seed));
  inner.define(R"(
def forward(self, x):
    if self.training:
        self.state = 0.5 * self.state + 1
    return x.mm(self.weight) * self.state
)");
  torch::jit::Module outer("Outer");
  outer.register_attribute("training", c10::BoolType::get(), true);
  outer.register_module("inner", inner);
  outer.define("def forward(self, x):\n    return self.inner.forward(x).tanh()\n");
  return outer;
}

TEST(TorchScript, TrainsShardedWithAnEmaAndResumes) {
  const auto folder = scratch_folder();
  const auto step = [](torch::jit::Module& model, int seed, bool whole) {
    const Tensor x = numbers({6, 6}, seed);
    model.forward({whole ? x : own(x)}).toTensor().square().mean().backward();
  };
  torch::jit::Module alone = scripted_model(0);
  torch::optim::SGD its_sgd(nn::ScriptModule(alone)->parameters(), telling_sgd());
  const auto state_of = [](const torch::jit::Module& model) {
    const torch::jit::Module inner = model.attr("inner").toModule();
    return torch::cat({inner.attr("weight").toTensor().flatten(), inner.attr("state").toTensor()});
  };
  Tensor average = state_of(alone).detach();
  for (const int run : {0, 1}) {
    torch::jit::Module ours = scripted_model(rank() + (7 * run));
    DistributedDataParallel ddp(group(), ours, {.sharding = Sharding::optimizer});
    SGD our_sgd(ddp, nn::ScriptModule(ours)->parameters(), telling_sgd());
    Ema ema(ddp, 0.75);
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("model", ours);
    checkpoints.track("optimizer", our_sgd);
    checkpoints.track("ema", ema);
    checkpoints.resume();
    for (const int seed : {run, run + 2}) {
      step(ours, seed, false);
      our_sgd.step();
      our_sgd.zero_grad();
      ema.update();
      its_sgd.zero_grad();
      step(alone, seed, true);
      its_sgd.step();
      average = average.lerp(state_of(alone).detach(), 0.25);
    }
    checkpoints.save(run);
    checkpoints.wait();
    EXPECT_TRUE(close(state_of(ours), state_of(alone)));
    save_weights(group(), ours, folder / "model.safetensors");
    const io::TensorFile saved = io::open_safetensors(folder / "model.safetensors");
    EXPECT_TRUE(close(saved.at("inner.state").read(), state_of(alone).slice(0, 18)));
    const Scope averaged = ema.swap_in();
    EXPECT_TRUE(close(state_of(ours), average));
  }
}

TEST(OnRankZero, RunsThereAloneAndItsErrorIsEveryRanks) {
  bool ran = false;
  group().on_rank_zero([&] { ran = true; });
  EXPECT_EQ(ran, rank() == 0);
  EXPECT_THAT(error_of([] { group().on_rank_zero([] { throw std::runtime_error("disk full"); }); }),
              HasSubstr("disk full"));
}

}  // namespace
}  // namespace lockstep::test
