#include "support/blocks.h"

namespace lockstep::test {
namespace {

TEST(ActivationCheckpointing, KeepsDropoutMasksStatisticsAndAutocast) {
  for (const at::ScalarType precision : {at::kFloat, at::kBFloat16}) {
    Twins<Tower> twins(0.3);
    checkpoint_activations(*twins.ours);
    DistributedDataParallel ddp(group(), *twins.ours,
                                {.bucket_bytes = 256, .sync_batch_norm = false});
    std::vector<Tensor> next_draws;
    for (const auto& tower : {twins.ours, twins.alone}) {
      torch::manual_seed(5);
      Tensor loss;
      {
        const Autocast autocast(group().device(), precision);
        loss = tower->loss_sum(numbers({7, 20}, 1));
      }
      loss.backward();
      next_draws.push_back(torch::rand({4}, group().device()));
    }
    EXPECT_TRUE(twins.same_gradients(precision == at::kFloat ? 1e-5 : 2e-2));
    EXPECT_TRUE(twins.same_weights());
    EXPECT_TRUE(next_draws[0].equal(next_draws[1]));
  }
}

TEST(Recomputing, UpdatesALargeBufferOnceAndRefusesToUpdateAFrozenParameter) {
  torch::nn::Module block;
  const Tensor codebook = block.register_buffer("codebook", numbers({1 << 17}, 0));
  const Tensor frozen = block.register_parameter("u", numbers({2}, 0), /*requires_grad=*/false);
  const Tensor x = numbers({2}, 1).requires_grad_();
  const auto updating = [&](const Tensor& state) {
    return recompute_in_backward(block, {x}, [state](const auto& in) {
      state.data().mul_(2);
      return (in[0] * state[0].clone()).sum();
    });
  };
  const Tensor expected = 2 * codebook;
  updating(codebook).backward();
  EXPECT_TRUE(close(codebook, expected, 0));
  EXPECT_TRUE(close(x.grad()[0], expected[0], 0));
  const auto update_frozen = [&](const auto& in) { return in[0] * frozen.mul_(2); };
  EXPECT_THAT(error_of([&] { recompute_in_backward(block, {x}, update_frozen); }),
              HasSubstr("its frozen parameter \"u\""));
}

TEST(Recomputing, TakesASliceThatTheBlockEditsAndAnInputThatIsRefilled) {
  const torch::nn::Module block;
  const Tensor weight = numbers({2}, 0).requires_grad_();
  const Tensor input = numbers({3, 4}, 0);
  const Tensor slice = input.narrow(1, 0, 2);
  Tensor kept;
  for (int step = 1; step < 3; ++step) {
    input.data().copy_(numbers({3, 4}, step));
    kept = recompute_in_backward(block, {slice}, [&](const auto& in) { return in[0] * weight; });
    EXPECT_TRUE(close(torch::autograd::grad({kept.sum()}, {weight}, {}, true)[0], slice.sum(0)));
  }
  const Tensor expected = 2 * slice.sum(0);
  recompute_in_backward(block, {slice}, [&](const auto& in) { return in[0].mul_(2) * weight; })
      .sum()
      .backward();
  EXPECT_TRUE(close(weight.grad(), expected));
}

}  // namespace
}  // namespace lockstep::test
