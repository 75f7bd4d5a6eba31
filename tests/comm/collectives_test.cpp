#include <lockstep/comm/communicator.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

// Small whole numbers, whose sums are exact in every dtype.
Tensor values_of(int rank, int64_t elements, at::ScalarType dtype) {
  return ((torch::arange(elements) * (rank + 3)) % 23).to(group().device(), dtype);
}

Tensor everybodys(int64_t elements, at::ScalarType dtype) {
  std::vector<Tensor> all(ranks());
  for (int rank = 0; rank < ranks(); ++rank) all[rank] = values_of(rank, elements, dtype);
  return torch::stack(all);
}

// The sizes take each of the shm backend's ways: inside the call, in one piece, and in several.
class Collectives : public ::testing::TestWithParam<std::tuple<at::ScalarType, int64_t>> {
 protected:
  const at::ScalarType dtype_ = std::get<0>(GetParam());
  const int64_t size_ = std::get<1>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(All, Collectives,
                         ::testing::Combine(::testing::Values(at::kFloat, at::kDouble,
                                                              at::kBFloat16, at::kHalf, at::kLong),
                                            ::testing::Values(0, 1, 5001, 600'003)));

TEST_P(Collectives, AllReduce) {
  const Tensor all = everybodys(size_, dtype_);
  const Tensor results = all[rank()].repeat({3, 1});
  Work sum = group().all_reduce_async(results[0]);
  Work least = group().all_reduce_async(results[1], Reduce::min);
  group().all_reduce(results[2], Reduce::max);
  least.wait();
  sum.wait();
  EXPECT_TRUE(results.equal(torch::stack({all.sum(0), all.amin(0), all.amax(0)})));
}

TEST_P(Collectives, ReduceScatter) {
  const Tensor all = everybodys(size_ * ranks(), dtype_);
  const Tensor input = all[rank()].clone();
  const Tensor output = input.new_empty({size_});
  group().reduce_scatter_async(output, input).wait();
  EXPECT_TRUE(output.equal(all.sum(0).narrow(0, rank() * size_, size_)));
  EXPECT_TRUE(input.equal(all[rank()]));
}

TEST_P(Collectives, AllGather) {
  const Tensor all = everybodys(size_, dtype_);
  const Tensor output = torch::empty_like(all);
  group().all_gather_async(output, all[rank()].clone()).wait();
  EXPECT_TRUE(output.equal(all));
}

TEST_P(Collectives, Broadcast) {
  const Tensor tensor = values_of(rank(), size_, dtype_);
  Work barrier = group().barrier_async();
  group().broadcast_async(tensor, ranks() - 1).wait();
  barrier.wait();
  EXPECT_TRUE(tensor.equal(values_of(ranks() - 1, size_, dtype_)));
}

TEST_P(Collectives, InPlaceInTheTransportsOwnMemory) {
  const Tensor all = everybodys(size_ * ranks(), dtype_);
  const Tensor whole = group().communicator().allocate(size_ * ranks(), dtype_).copy_(all[rank()]);
  const Tensor slice = whole.narrow(0, rank() * size_, size_);
  group().reduce_scatter(slice, whole);
  group().all_gather(whole, slice);
  EXPECT_TRUE(whole.equal(all.sum(0)));
  group().all_reduce(whole.copy_(all[rank()]));
  EXPECT_TRUE(whole.equal(all.sum(0)));
  group().broadcast(whole.copy_(all[rank()]), ranks() - 1);
  EXPECT_TRUE(whole.equal(all[ranks() - 1]));
}

TEST(Group, ReducesAStridedTensorAndLeavesItsGapsAlone) {
  const Tensor matrix = torch::ones({4, 3}, group().device());
  group().all_reduce(matrix.select(1, 1));
  EXPECT_TRUE(close(matrix, torch::tensor({1, ranks(), 1}).expand({4, 3}), 0));
}

TEST(Group, MovesOneElementOfAnyStride) {
  const Tensor matrix = torch::full({1, 3}, rank() + 1.0, group().device());
  const Tensor gathered = matrix.new_empty({ranks()});
  group().all_gather(gathered, matrix.select(1, 0));
  group().broadcast(matrix.select(1, 1));
  EXPECT_TRUE(close(gathered, torch::arange(ranks()) + 1, 0));
  EXPECT_TRUE(close(matrix[0], torch::tensor({rank() + 1, 1, rank() + 1}), 0));
}

TEST(Group, TheCpuBackendsAddInRankOrderAndNcclInAny) {
  torch::manual_seed(0);
  const Tensor all = torch::randn({ranks(), 200'000}).to(group().device());
  Tensor expected = all[0].clone();
  for (int rank = 1; rank < ranks(); ++rank) expected = expected + all[rank];
  group().all_reduce(all[rank()]);
  EXPECT_TRUE(close(all[rank()], expected, group().backend() == Backend::nccl ? 1e-6 : 0));
}

TEST(Group, ScalarsAndFlags) {
  EXPECT_EQ(group().reduce((int64_t{1} << 55) + rank()),
            (int64_t{ranks()} << 55) + (ranks() * (ranks() - 1) / 2));
  EXPECT_EQ(group().reduce(rank() + 0.5, Reduce::max), ranks() - 0.5);
  EXPECT_TRUE(std::isnan(group().reduce(rank() == ranks() - 1 ? NAN : 1.0, Reduce::min)));
  EXPECT_TRUE(group().any(rank() == ranks() - 1));
  EXPECT_FALSE(group().any(false));
  EXPECT_EQ(group().all(rank() == 0), ranks() == 1);
}

TEST(Group, GathersUnequalLengths) {
  const auto tensors = group().all_gather(torch::full({rank(), 2}, rank(), group().device()));
  const auto texts = group().all_gather(std::string(size_t{9000} * rank(), 'x'));
  for (int rank = 0; rank < ranks(); ++rank) {
    EXPECT_TRUE(close(tensors.at(rank), torch::full({rank, 2}, rank), 0));
    EXPECT_EQ(texts.at(rank), std::string(size_t{9000} * rank, 'x'));
  }
}

TEST(Group, OneRanksErrorBecomesEverybodys) {
  const auto fail_on_last = [] {
    if (rank() == ranks() - 1) throw std::invalid_argument("no such file");
  };
  EXPECT_THAT([&] { group().together(fail_on_last); },
              ::testing::ThrowsMessage<std::invalid_argument>(HasSubstr("no such file")));
}

TEST(Group, RefusesWhatCannotWork) {
  const Tensor tensor = torch::ones({3}, group().device());
  EXPECT_THAT(error_of([] { group().all_reduce(torch::ones({3}, at::kMeta)); }),
              AllOf(HasSubstr("is on meta"), HasSubstr("collectives_test.cpp")));
  EXPECT_THAT(error_of([&] { group().all_gather(tensor.repeat({7}), tensor); }),
              HasSubstr("has 21 elements"));
  EXPECT_THAT(error_of([&] { group().broadcast(tensor, ranks()); }),
              HasSubstr("the ranks go from 0"));
  EXPECT_THAT(error_of([&] { group().all_reduce(tensor.to(at::kBool)); }),
              HasSubstr("can be reduced"));
}

TEST(Group, EachRankGetsASeedOfItsOwn) {
  group().seed_per_rank(7);
  const auto draws =
      group().all_gather(std::to_string(torch::rand({}, group().device()).item<double>()));
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), draws.size());
  group().seed_per_rank(7);
  EXPECT_EQ(std::to_string(torch::rand({}, group().device()).item<double>()), draws[rank()]);
}

}  // namespace
}  // namespace lockstep::test
