// What only shows on a GPU, whose work runs behind the host and on several streams.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/core/tensors/across_ranks.h>

#include "support/twins.h"

namespace lockstep::test {
namespace {

bool on_gpu() { return group().device().is_cuda(); }

// Runs `work` on a side stream that waits for the current one, and that the current one waits for.
Tensor on_side_stream(const Tensor& input, const std::function<Tensor(const Tensor&)>& work) {
  if (!on_gpu()) return work(input);
  const c10::impl::VirtualGuardImpl streams(at::kCUDA);
  const c10::Stream usual = streams.getStream(group().device());
  const c10::Stream side = streams.getStreamFromGlobalPool(group().device());
  const auto order = [](c10::Stream first, c10::Stream second) {
    c10::Event event(at::kCUDA);
    event.record(first);
    event.block(second);
  };
  order(usual, side);
  input.record_stream(side);
  const c10::StreamGuard guard(side);
  Tensor output = work(input);
  output.record_stream(usual);
  order(side, usual);
  return output;
}

TEST(SideStreams, OneBucketTakesGradientsFromSeveral) {
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer}) {
    Twins<> twins;
    DistributedDataParallel ddp(group(), *twins.ours, {.sharding = sharding});
    const auto loss_sum = [](Net& net, const Tensor& x) {
      // The branches share nothing, so autograd orders neither after the other.
      const Tensor wide = x.repeat({1, 7}).narrow(1, 0, 40);
      return on_side_stream(wide, net.b).square().sum() +
             on_side_stream(wide, net.c).square().sum() + net.loss_sum(x);
    };
    SGD ours(ddp, twins.ours->parameters(), telling_sgd());
    torch::optim::SGD alone(twins.alone->parameters(), telling_sgd());
    for (int step = 0; step < 3; ++step) {
      const Tensor x = numbers({7, 6}, step);
      ours.zero_grad();
      ddp.backward(loss_sum(*twins.ours, own(x)), own(x).size(0));
      ours.step();
      alone.zero_grad();
      (loss_sum(*twins.alone, x) / 7).backward();
      alone.step();
    }
    EXPECT_TRUE(twins.same_weights());
  }
}

TEST(LateVerdict, NanWeightsAreNeverSaved) {
  const auto folder = scratch_folder();
  const std::vector<std::function<void(Net&)>> saves{
      [&](Net& net) { save_weights(group(), net, folder / "model.safetensors"); },
      [&](Net& net) {
        Checkpoints checkpoints(group(), folder);
        checkpoints.track("weight", net.a->weight);
        checkpoints.save(1);
      }};
  for (const auto& save : saves) {
    const auto net = Twins<>::make(0);
    const DistributedDataParallel ddp(group(), *net);
    const auto step_and_save = [&] {
      net->loss_sum(numbers({4, 6}, 0) * NAN).backward();
      torch::optim::SGD(net->parameters(), 0.1).step();
      save(*net);
    };
    EXPECT_THAT(error_of(step_and_save), HasSubstr("is NaN or infinite in backward #1"));
  }
}

TEST(Checkpoints, ATensorThatIsStillUndefinedComesBackWhereItWas) {
  const auto folder = scratch_folder();
  const auto resume = [&](Tensor on_device, Tensor on_host) {
    Checkpoints checkpoints(group(), folder);
    checkpoints.track_per_rank("on device", on_device);
    checkpoints.track("on host", on_host);
    checkpoints.save(checkpoints.resume().value_or(0) + 1);
    checkpoints.wait();
    return std::pair(on_device.device(), on_host.device());
  };
  const auto saved = resume(numbers({3}, 0), torch::ones({3}));
  EXPECT_EQ(resume({}, {}), saved);
}

TEST(Checksums, NoticeChangesThatCancelInAnyDtypeAndPiece) {
  const Tensor large = numbers({(1 << 20) + 5}, 0);
  std::vector<Tensor> tensors{large, large.clone(), large.clone(), large.clone(),
                              large.narrow(0, 1, 3).to(at::kHalf)};
  tensors[2].narrow(0, 1 << 20, 2).neg_();
  tensors[3].view(at::kInt).narrow(0, 7, 2).add_(
      torch::tensor({1, -1}, large.options().dtype(at::kInt)));
  tensors.push_back(tensors[4].flip(0));
  tensors.push_back(large.narrow(0, 0, 0));
  const std::vector<uint64_t> sums = detail::checksums(tensors);
  EXPECT_EQ(sums[0], sums[1]);
  EXPECT_EQ(std::set(sums.begin(), sums.end()).size(), sums.size() - 1);
}

}  // namespace
}  // namespace lockstep::test
