// Hooks and inputs see the gradients that they would in one process.
#include <torch/csrc/autograd/function_hook.h>

#include "support/loops.h"

namespace {

// A user's own function, so it lies outside lockstep's namespace.
struct ClampGradient : torch::autograd::Function<ClampGradient> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.clone();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0].clamp(-0.01, 0.01)};
  }
};

}  // namespace

namespace lockstep::test {
namespace {

Tensor clamp(const Tensor& gradient) { return gradient.clamp(-0.01, 0.01); }

struct Hooks : EachSharding, Twins<Classifier> {
  using Loss = std::function<Tensor(Classifier&, const Tensor&)>;

  /// Takes steps with each form of backward, on batches of 7 rows and of 2.
  void train(const Loss& mean_of,
             const std::function<void(const Tensor&, const Tensor&)>& check = {}) {
    for (const int form : {0, 1, 2}) {
      const Tensor all = numbers({9, 6}, form);
      const auto loader = shares_of(all, 7);
      int64_t begin = 0;
      for (const auto& batch : *loader) {
        const Tensor share = group().to_device(batch.data).clone();
        const Tensor whole = all.slice(0, begin, begin + 7).clone();
        begin += 7;
        our_sgd.zero_grad();
        its_sgd.zero_grad();
        const Tensor loss = mean_of(*ours, share);
        const int64_t rows = share.size(0);
        if (form == 0) loss.backward();
        if (form == 1) ddp.backward_mean(loss, rows);
        if (form == 2) ddp.backward(loss * rows, rows);
        mean_of(*alone, whole).backward();
        if (check) check(share, whole);
        our_sgd.step();
        its_sgd.step();
      }
    }
    EXPECT_TRUE(same_weights(1e-4));
  }

  DistributedDataParallel ddp{group(), *ours, small_buckets(GetParam())};
  SGD our_sgd{ddp, ours->parameters(), telling_sgd()};
  torch::optim::SGD its_sgd{alone->parameters(), telling_sgd()};
};
INSTANTIATE_TEST_SUITE_P(Shares, Hooks, all_shardings());

TEST_P(Hooks, OfParametersRunOnTheReducedGradient) {
  for (const auto& model : {ours, alone}) {
    for (const Tensor& parameter : model->parameters()) parameter.register_hook(clamp);
  }
  train([](Classifier& model, const Tensor& x) { return model.forward(x).square().mean(); });
}

TEST_P(Hooks, OfActivationsAndInputsHaveOneProcesssScale) {
  train(
      [](Classifier& model, const Tensor& x) {
        const Tensor features = model.features(x.requires_grad_());
        features.register_hook(clamp);
        return model.head(features).square().mean();
      },
      [](const Tensor& share, const Tensor& whole) {
        EXPECT_TRUE(close(share.grad(), own(whole.grad()), 1e-3, 1e-7));
      });
}

TEST_P(Hooks, AndSoHasAFunctionOfTheUsers) {
  train([](Classifier& model, const Tensor& x) {
    return model.head(ClampGradient::apply(model.features(x))).square().mean();
  });
}

TEST_P(Hooks, MayBeOnOneRankAlone) {
  train([](Classifier& model, const Tensor& x) {
    const Tensor logits = model.forward(x);
    if (rank() == 0) logits.register_hook([](const Tensor& /*for_the_log*/) {});
    return logits.square().mean();
  });
}

TEST_P(Hooks, InTheLastMicroBatchKnowTheWholeCount) {
  const Tensor x = numbers({14, 6}, 0).requires_grad_();
  const auto halves = x.chunk(2);
  ((alone->forward(halves[0]).square().sum() + alone->forward(halves[1]).square().sum()) / 14)
      .backward();
  Tensor share;
  for (const int half : {0, 1}) {
    const Scope local = half == 0 ? ddp.no_sync() : nullptr;
    share = own(halves[half]).detach().requires_grad_();
    ddp.backward(ours->forward(share).square().sum(), share.size(0));
  }
  EXPECT_TRUE(close(share.grad(), own(x.grad().chunk(2)[1]), 1e-4));
  our_sgd.step();
  its_sgd.step();
  EXPECT_TRUE(same_weights(1e-4));
}

TEST_P(Hooks, ThatRemoveANanLetTheStepHappen) {
  for (const auto& model : {ours, alone})
    model->head->bias.register_hook(
        [](const Tensor& gradient) { return gradient.nan_to_num(0.5); });
  train([](Classifier& model, const Tensor& x) {
    return model.forward(x).square().mean() + (model.head->bias * NAN).sum();
  });
}

TEST(PostAccumulateHook, SeesTheReducedGradientAndMayThrow) {
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    void operator()(const Tensor& parameter) override {
      throw std::runtime_error(c10::str("my hook saw ", parameter.grad()[0].item<float>()));
    }
  };
  const auto net = Twins<>::make(0);
  const DistributedDataParallel ddp(group(), *net);
  torch::autograd::impl::set_post_acc_grad_hooks(net->a->bias, std::make_unique<Hook>());
  EXPECT_EQ(error_of([&] { (net->a->bias * 2 * rank()).sum().backward(); }),
            c10::str("my hook saw ", ranks() - 1));
  EXPECT_EQ(net->a->bias.grad()[0].item<float>(), ranks() - 1);
}

}  // namespace
}  // namespace lockstep::test
