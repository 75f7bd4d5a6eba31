#include "support/blocks.h"

namespace lockstep::test {
namespace {

TEST(SyncBatchNorm, EqualsOneProcessAlsoWithAnEmptyShare) {
  Twins<Tower> twins;
  synchronize_batch_norm(group(), *twins.ours);
  DistributedDataParallel ddp(group(), *twins.ours, small_buckets());
  for (const bool all_on_last : {false, true}) {
    const Tensor x = (numbers({7, 20}, 1) * 2) + 3;
    const Tensor share = all_on_last ? x.narrow(0, 0, rank() == ranks() - 1 ? 7 : 0) : own(x);
    ddp.backward(twins.ours->loss_sum(share), share.size(0));
    (twins.alone->loss_sum(x) / 7).backward();
    EXPECT_TRUE(twins.same_gradients(1e-4));
    EXPECT_TRUE(twins.same_weights());
  }
}

TEST(PlainBatchNorm, AllRanksEndWithTheStatisticsOfOneThatHadData) {
  Twins<Tower> twins;
  DistributedDataParallel ddp(group(), *twins.ours);
  const Tensor x = numbers({7, 20}, 1);
  const Tensor share = x.narrow(0, 0, rank() == ranks() - 1 ? 7 : 0);
  ddp.backward(twins.ours->loss_sum(share), share.size(0));
  twins.alone->loss_sum(x);
  EXPECT_TRUE(twins.same_weights());
}

TEST(Autocast, SeesEachStepsWeights) {
  const auto net = Twins<>::make(0);
  const auto features = [&] {
    const Autocast autocast(group().device(), at::kBFloat16);
    return net->features(numbers({2, 6}, 0));
  };
  EXPECT_EQ(features().scalar_type(), at::kBFloat16);
  for (const Tensor& parameter : net->parameters()) parameter.data().zero_();
  EXPECT_EQ(features().abs().max().item<float>(), 0);
  EXPECT_EQ(net->features(numbers({2, 6}, 0)).scalar_type(), at::kFloat);
}

TEST(Copies, AFrozenCopyIsRankZerosAndSharesNothing) {
  Twins<> twins;
  const auto copy = frozen_copy(group(), *twins.ours, std::make_shared<Net>());
  twins.ours->a->weight.data().zero_();
  EXPECT_TRUE(close(copy->a->weight, twins.alone->a->weight, 0));
  EXPECT_EQ(copy->a->weight.device(), group().device());
  EXPECT_FALSE(copy->is_training() || copy->a->weight.requires_grad());
  EXPECT_THAT(error_of([&] { frozen_copy(group(), *twins.ours, twins.ours); }),
              HasSubstr("\"trunk.weight\""));
}

TEST(Copies, AnEmaStartsFromTheBroadcastWeightsAndSwapsInAndOut) {
  Twins<> twins;
  const DistributedDataParallel ddp(group(), *twins.ours);
  Ema ema(ddp, 0.75);
  const Tensor start = twins.alone->a->weight;
  twins.ours->a->weight.data().add_(4);
  ema.update();
  ema.update();
  {
    const Scope averaged = ema.swap_in();
    EXPECT_TRUE(close(twins.ours->a->weight, start + 1.75));
  }
  EXPECT_TRUE(close(twins.ours->a->weight, start + 4, 0));
}

TEST(Metrics, EachSampleCountsOnce) {
  for (const int64_t samples : {10, 2}) {
    const Tensor values = torch::arange(samples, group().device()).square();
    Mean mean;
    for (const Tensor& batch : own(values).split(3)) mean.add(batch, batch.size(0));
    mean.add(values.narrow(0, 0, 0).to(at::kFloat).mean() * 0, 0);
    mean.add(NAN, 0);
    const Mean::Result result = mean.reduce(group());
    EXPECT_EQ(result.count, samples);
    EXPECT_EQ(result.value, samples == 10 ? 28.5 : 0.5);
  }
}

}  // namespace
}  // namespace lockstep::test
