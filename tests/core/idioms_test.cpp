// LibTorch idioms from public bug reports that the random programs do not draw.
#include "support/twins.h"

namespace lockstep::test {
namespace {

/// A stem, two blocks and a head, all without BatchNorm.
struct Stack : torch::nn::Cloneable<Stack> {
  struct Layer : torch::nn::Cloneable<Layer>, nn::Block {
    Layer() { Layer::reset(); }
    void reset() override { linear = register_module("linear", torch::nn::Linear(6, 6)); }
    Tensor forward(const Tensor& x) {
      return run({x}, [this](const Tensors& in) { return linear(in[0]).tanh(); });
    }

    torch::nn::Linear linear = nullptr;
  };

  Stack() { Stack::reset(); }
  void reset() override {
    stem = register_module("stem", torch::nn::Linear(6, 6));
    first = register_module("first", std::make_shared<Layer>());
    second = register_module("second", std::make_shared<Layer>());
    head = register_module("head", torch::nn::Linear(6, 2));
  }
  Tensor loss(const Tensor& x) {
    return head(second->forward(first->forward(stem(x)))).square().mean();
  }

  torch::nn::Linear stem = nullptr;
  std::shared_ptr<Layer> first;
  std::shared_ptr<Layer> second;
  torch::nn::Linear head = nullptr;
};

class Idioms : public ::testing::TestWithParam<Sharding>, protected Twins<Stack> {
 protected:
  using Loop = std::function<void(Stack&, torch::optim::Optimizer&, const Tensor&)>;

  void attach(const std::function<std::vector<Tensor>(Stack&)>& trained = [](Stack& model) {
    return model.parameters();
  }) {
    our_sgd_.reset();
    ddp_.emplace(group(), *ours, small_buckets(GetParam()));
    our_sgd_.emplace(*ddp_, trained(*ours), telling_sgd());
    its_sgd_.emplace(trained(*alone), telling_sgd());
  }

  /// Runs one iteration on both twins. The shares are equal, so a mean loss is right.
  void on_both(const Loop& iteration) {
    const Tensor x = numbers({6, 6}, ++seed_);
    our_sgd_->zero_grad();
    iteration(*ours, *our_sgd_, own(x));
    its_sgd_->zero_grad();
    iteration(*alone, *its_sgd_, x);
  }

  void step() {
    on_both([](Stack& model, torch::optim::Optimizer& optimizer, const Tensor& x) {
      model.loss(x).backward();
      optimizer.step();
    });
  }

  static bool is_sharded() { return GetParam() != Sharding::none; }

  std::optional<DistributedDataParallel> ddp_;
  std::optional<SGD> our_sgd_;
  std::optional<torch::optim::SGD> its_sgd_;
  int seed_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Each, Idioms,
                         ::testing::Values(Sharding::none, Sharding::optimizer, Sharding::full));

TEST_P(Idioms, AHookOnAParameterFromBeforeOrAfterAttaching) {
  const auto halve = [](const Tensor& gradient) { return gradient / 2; };
  for (const auto& model : {ours, alone}) model->stem->weight.register_hook(halve);
  attach();
  for (const auto& model : {ours, alone}) model->first->linear->weight.register_hook(halve);
  step();
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, TwoBackwardsThroughARetainedGraph) {
  attach();
  on_both([&](Stack& model, torch::optim::Optimizer& optimizer, const Tensor& x) {
    const Tensor loss = model.loss(x);
    {
      const Scope local = ddp_->no_sync();
      loss.backward({}, /*retain_graph=*/true);
    }
    (3 * loss).backward();
    optimizer.step();
  });
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, AGradientOfTheParametersBeforeBackward) {
  attach();
  on_both([](Stack& model, torch::optim::Optimizer& optimizer, const Tensor& x) {
    const auto found = torch::autograd::grad({model.loss(numbers({3, 6}, 0))}, model.parameters());
    (model.loss(x) * (1 + found[2].norm())).backward();
    optimizer.step();
  });
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, ANewHeadAndANewAttachment) {
  attach();
  step();
  ddp_.reset();
  EXPECT_TRUE(same_weights());
  for (const auto& model : {ours, alone}) {
    torch::manual_seed(7);
    model->head = model->replace_module("head", torch::nn::Linear(6, 5));
    model->head->to(group().device());
  }
  attach();
  step();
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, AGroupIsAddedAgainAfterTheResumeThatRestoredIt) {
  const auto start = [&] {
    for (const auto& model : {ours, alone}) model->stem->weight.set_requires_grad(false);
    attach([](Stack& model) {
      std::vector<Tensor> all = model.parameters();
      all.erase(all.begin());
      return all;
    });
  };
  const auto unfreeze = [](Stack& model, torch::optim::Optimizer& optimizer) {
    model.stem->weight.set_requires_grad(true);
    optimizer.add_param_group(
        {{model.stem->weight}, std::make_unique<torch::optim::SGDOptions>(telling_sgd().lr(0.2))});
  };
  const auto with_checkpoints = [&, folder = scratch_folder()](bool saves) {
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("model", *ours);
    checkpoints.track("optimizer", *our_sgd_);
    saves ? checkpoints.save(1) : void(checkpoints.resume());
    checkpoints.wait();
  };
  start();
  unfreeze(*ours, *our_sgd_);
  unfreeze(*alone, *its_sgd_);
  step();
  our_sgd_->param_groups()[1].options().set_lr(0.1);
  with_checkpoints(/*saves=*/true);

  const auto earlier = std::exchange(ours, make(9));
  auto state = std::move(its_sgd_->state());
  start();
  unfreeze(*alone, *its_sgd_);
  its_sgd_->state() = std::move(state);
  its_sgd_->param_groups()[1].options().set_lr(0.1);
  with_checkpoints(/*saves=*/false);
  unfreeze(*ours, *our_sgd_);
  step();
  EXPECT_TRUE(same_weights());
  our_sgd_.reset();
  ddp_.reset();
}

TEST_P(Idioms, ACloneOrTorchSaveHasTheWeightsOrIsRefused) {
  attach();
  step();
  std::stringstream file;
  if (GetParam() == Sharding::full) {
    const auto refused = HasSubstr("parameter \"first.linear.weight\" is fully sharded");
    EXPECT_THAT(error_of([&] { ours->clone(); }), refused);
    EXPECT_THAT(error_of([&] { torch::save(ours, file); }), refused);
    EXPECT_THAT(error_of([&] { ours->first->linear->weight.data().zero_(); }), refused);
    return;
  }
  const auto clone = std::dynamic_pointer_cast<Stack>(ours->clone());
  torch::save(ours, file);
  const Tensor expected = alone->first->linear->weight.clone();
  step();
  auto loaded = make(5);
  torch::load(loaded, file);
  EXPECT_TRUE(close(clone->first->linear->weight, expected));
  EXPECT_TRUE(close(loaded->first->linear->weight, expected));
}

TEST_P(Idioms, AViewFromBeforeAttachingFollowsTheWeightOrIsRefused) {
  const Tensor view = ours->first->linear->weight.detach().t();
  attach();
  step();
  if (GetParam() == Sharding::full) {
    EXPECT_THAT(error_of([&] { view.clone(); }), HasSubstr("\"first.linear.weight\", which has"));
  } else {
    EXPECT_TRUE(close(view, alone->first->linear->weight.t()));
  }
}

TEST_P(Idioms, LoadingAfterAttachingTakesEffect) {
  attach();
  step();
  for (auto model : {ours, alone}) {
    const auto source = make(5);
    std::stringstream file;
    torch::save(source, file);
    if (model == alone || GetParam() != Sharding::full) {
      torch::load(model, file);
      continue;
    }
    EXPECT_THAT(error_of([&] { torch::load(model, file); }), HasSubstr("nn::fill"));
    nn::fill(
        *model, [&](auto& name) { return source->named_parameters()[name]; }, group().device());
  }
  step();
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, AGradientWithAGraphIsRefusedByName) {
  attach();
  const auto second_derivative = [&] {
    ours->loss(numbers({2, 6}, rank())).backward({}, true, /*create_graph=*/true);
    ours->head->weight.grad().sum().backward();
  };
  EXPECT_THAT(error_of(second_derivative),
              AllOf(HasSubstr("the gradient of \"head."), HasSubstr("torch::autograd::grad")));
  ours->zero_grad();  // Each `.grad` and its graph keep each other alive.
}

TEST_P(Idioms, StockClippingWorksOrIsRefusedByName) {
  attach();
  const auto clip = [](Stack& model) {
    torch::nn::utils::clip_grad_norm_(model.parameters(), 0.01);
  };
  const Loop iteration = [&](Stack& model, torch::optim::Optimizer& optimizer, const Tensor& x) {
    model.loss(x).backward();
    clip(model);
    optimizer.step();
  };
  if (is_sharded()) {
    EXPECT_THAT(error_of([&] { on_both(iteration); }),
                AllOf(HasSubstr("\"stem.weight\" is sharded"), HasSubstr("clip_norm")));
  } else {
    on_both(iteration);
  }
  EXPECT_TRUE(same_weights());
}

TEST_P(Idioms, AStockZeroGradDropsAReducedGradient) {
  attach();
  on_both([](Stack& model, torch::optim::Optimizer& optimizer, const Tensor& x) {
    model.loss(2 * x).backward();
    model.zero_grad();
    model.loss(x).backward();
    optimizer.step();
  });
  EXPECT_TRUE(same_weights());
}

// Python's first `register_post_accumulate_grad_hook` overwrites the slot in this way.
TEST_P(Idioms, APostAccumulateHookFromAfterAttachingRunsAndOutlivesTheAttachment) {
  struct Counter final : torch::autograd::PostAccumulateGradHook {
    explicit Counter(int& calls) : calls(calls) {}
    void operator()(const Tensor& /*parameter*/) override { ++calls; }
    int& calls;
  };
  int calls = 0;
  attach();
  torch::autograd::impl::set_post_acc_grad_hooks(ours->stem->weight,
                                                 std::make_unique<Counter>(calls));
  step();
  EXPECT_TRUE(same_weights());
  EXPECT_EQ(calls, 1);
  ddp_.reset();
  ours->stem->weight.sum().backward();
  EXPECT_EQ(calls, 2);
}

}  // namespace
}  // namespace lockstep::test
