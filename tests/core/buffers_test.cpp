// What becomes of buffers that the ranks change, and of BatchNorm's.
#include "support/loops.h"

namespace lockstep::test {
namespace {

struct ChangedBuffers : ::testing::Test {
  void SetUp() override {
    if (ranks() == 1) GTEST_SKIP();
  }

  /// The error of a step in which `edit` changes the buffers.
  std::string error_after(std::optional<bool> broadcast_buffers, const std::function<void()>& edit,
                          double count = 2) {
    DistributedDataParallel ddp(group(), *net, {.broadcast_buffers = broadcast_buffers});
    return late_error_of(ddp, [&] {
      edit();
      ddp.backward(net->loss_sum(numbers({2, 6}, rank())), count);
    });
  }

  std::shared_ptr<Net> net = Twins<>::make(0);
  Tensor mask =
      net->register_buffer("mask", torch::full({50, 50}, -INFINITY, group().device()).triu(1));
  Tensor codes = net->register_buffer("codes", numbers({5}, 0));
  Tensor counts = net->register_buffer("counts", numbers({3}, 0).to(at::kLong));
  const std::string nothing = "nothing was thrown";
};

TEST_F(ChangedBuffers, StopTheJobByNameIfTheyDiffer) {
  EXPECT_THAT(error_after({}, [&] { codes.data().lerp_(numbers({5}, rank()), 1e-3); }),
              AllOf(HasSubstr("buffer \"codes\" has changed differently on rank 1"),
                    HasSubstr("broadcast_buffers")));
  EXPECT_THAT(error_after({}, [&] { counts[2].add_(rank()); }), HasSubstr("buffer \"counts\""));
}

TEST_F(ChangedBuffers, MayDifferByRoundingOrOnARankWithoutSamples) {
  EXPECT_EQ(error_after({}, [&] { codes.mul_(2 + (4e-7 * rank())); }), nothing);
  EXPECT_TRUE(close(codes, numbers({5}, 0) * 2, 0));
  const bool is_idle = rank() == 0;
  EXPECT_EQ(error_after({}, [&] { codes.mul_(is_idle ? 1 : 2); }, is_idle ? 0 : 2), nothing);
  EXPECT_TRUE(close(codes, numbers({5}, 0) * 4, 0));
}

TEST_F(ChangedBuffers, AreOverwrittenOrKeptIfTheOptionSaysSo) {
  EXPECT_EQ(error_after(true, [&] { codes.fill_(rank()); }), nothing);
  EXPECT_EQ(codes[0].item<int>(), 0);
  EXPECT_EQ(error_after(false, [&] { codes.fill_(rank()); }), nothing);
  EXPECT_EQ(codes[0].item<int>(), rank());
}

TEST_F(ChangedBuffers, OfDifferentShapesNeedBroadcastBuffersOff) {
  const auto grow = [&] { codes.set_data(numbers({3 + rank()}, rank())); };
  EXPECT_THAT(error_after(true, grow),
              AllOf(HasSubstr("buffer \"codes\""), HasSubstr("broadcast_buffers = false")));
  net->zero_grad();
  EXPECT_EQ(error_after(false, grow), nothing);
  EXPECT_TRUE(close(codes, numbers({3 + rank()}, rank()), 0));
}

TEST(AttachedBatchNorm, IsLocalIfThatIsAskedForAndAfterDetaching) {
  Twins<Classifier> twins;
  const Tensor x = numbers({4, 6}, rank());
  {
    const DistributedDataParallel ddp(group(), *twins.ours, {.sync_batch_norm = false});
    const Tensor logits = twins.ours->forward(x);
    EXPECT_TRUE(close(logits, twins.alone->forward(x)));
    EXPECT_EQ(late_error_of(ddp, [&] { logits.sum().backward(); }), "nothing was thrown");
  }
  DistributedDataParallel(group(), *twins.ours).check_replicas();
  EXPECT_TRUE(close(twins.ours->forward(x), twins.alone->forward(x)));
}

TEST(AttachedBatchNorm, ItsCloneIsRefusedOnAShareUntilItIsSynchronisedToo) {
  if (ranks() == 1) GTEST_SKIP();
  torch::nn::BatchNorm1d model(6);
  model->to(group().device());
  const DistributedDataParallel ddp(group(), *model);
  const auto clone = std::dynamic_pointer_cast<torch::nn::BatchNorm1dImpl>(model->clone());
  const Tensor all = numbers({7, 6}, 0);
  const auto loader = shares_of(all, 7);
  for (const auto& batch : *loader) {
    const Tensor share = group().to_device(batch.data);
    const Tensor expected = own(clone->forward(all));
    EXPECT_THAT(error_of([&] { clone->forward(share); }), HasSubstr("such as a clone's"));
    synchronize_batch_norm(group(), *clone);
    EXPECT_TRUE(close(clone->forward(share), expected, 1e-4));
  }
}

}  // namespace
}  // namespace lockstep::test
