// Whatever graphs the ranks run, and however the batch is cut, the result is one process's.
#include <rapidcheck.h>

#include "support/twins.h"

namespace lockstep::test {
namespace {

constexpr int kLayers = 5;
constexpr int64_t kWidth = 9;

// A user's own checkpointing, which runs a backward inside backward.
struct Reentrant : torch::autograd::Function<Reentrant> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        nn::LinearImpl* layer) {
    context->save_for_backward({x});
    context->saved_data["layer"] = std::bit_cast<int64_t>(layer);
    return layer->forward(x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const at::AutoGradMode enable(true);
    std::bit_cast<nn::LinearImpl*>(context->saved_data["layer"].toInt())
        ->forward(x)
        .backward(gradients[0]);
    return {x.grad(), {}};
  }
};

/// Layers in the order of their use, each plain (0), recomputed (1) or re-entrant (2).
using Path = std::vector<std::pair<int, int>>;

struct Layers : torch::nn::Module {
  Layers() {
    for (int index = 0; index < kLayers; ++index)
      all.push_back(register_module(std::to_string(index), nn::Linear(kWidth, kWidth)));
  }

  Tensor loss_sum(const Tensor& input, const Path& path, bool plainly) {
    Tensor x = input.detach().requires_grad_();
    for (const auto& [index, way] : path) {
      nn::LinearImpl* const layer = all[index].get();
      if (plainly || way == 0) {
        x = layer->forward(x);
      } else if (way == 1) {
        x = recompute_in_backward(*layer, {x},
                                  [layer](const auto& in) { return layer->forward(in[0]); });
      } else {
        x = Reentrant::apply(x, layer);
      }
      x = x.tanh();
    }
    return x.square().sum();
  }

  std::vector<nn::Linear> all;
};

template <class T>
T any_below(T end) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(0, end));
}

Path any_path() {
  Path path(1 + any_below(5));
  for (auto& [index, way] : path) {
    index = any_below(kLayers);
    way = any_below(3);
  }
  return path;
}

// Every rank draws all ranks' work from the same seed, and does its own part of it.
void run_random_job() {
  const bool exact = any_below(2) == 0;
  const DataParallelOptions options{
      .sharding = any_below(2) == 0 ? Sharding::none : Sharding::optimizer,
      .bucket_bytes = 1 + any_below(1500)};
  Twins<Layers> twins;
  DistributedDataParallel ddp(group(), *twins.ours, options);
  SGD ours(ddp, twins.ours->parameters(), telling_sgd());
  torch::optim::SGD alone(twins.alone->parameters(), telling_sgd());

  for (int step = 0; step < 3; ++step) {
    Tensor total = torch::zeros({}, group().device());
    int64_t count = 0;
    for (int owner = 0; owner < ranks(); ++owner) {
      for (int left = any_below(3); left >= 0; --left) {
        const Tensor x = numbers({any_below(4), kWidth}, any_below(1000));
        const Path path = any_path();
        total = total + twins.alone->loss_sum(x, path, true);
        count += x.size(0);
        if (owner != rank()) continue;
        const Scope local = left > 0 ? ddp.no_sync() : nullptr;
        const Tensor loss = twins.ours->loss_sum(x, path, false);
        exact ? void(ddp.backward(loss, x.size(0))) : loss.backward();
      }
    }
    if (count > 0 || !exact) (total / (exact ? count : ranks())).backward();
    ours.step();
    alone.step();
    ours.zero_grad();
    alone.zero_grad();
  }
  RC_ASSERT(group().all(static_cast<bool>(twins.same_weights(1e-4))));
}

TEST(RandomGraphs, EqualOneProcess) { EXPECT_TRUE(rc::check(run_random_job)); }

}  // namespace
}  // namespace lockstep::test
