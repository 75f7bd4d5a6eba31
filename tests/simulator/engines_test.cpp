// The simulator's own machinery: kernels on fibres, and the comparison of strided memory.
#include <numeric>
#include <random>
#include <set>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <gmock/gmock.h>

#include <lockstep/simulator/kernels/device_on_host.h>
#include <lockstep/simulator/machine/access.h>

// clang-format off
#include <lockstep/simulator/kernels/cuda_on_host.h>
#include <lockstep/ops/kernels/gpu/memory.cuh>
// clang-format on

namespace lockstep::simulator {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Each block's running sums: within a warp by shuffles, and across its warps through shared memory.
__global__ void running_sums(int* values, int* total) {
  __shared__ int of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  int& own = values[(blockIdx.x * blockDim.x) + threadIdx.x];
  int sum = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0U, sum, distance);
    if (std::cmp_greater_equal(lane, distance)) sum += before;
  }
  if (lane == 31) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  // The later warps' sums, which only a barrier makes visible to the first.
  if (threadIdx.x == 0) atomicAdd(total, std::reduce(of_warp, of_warp + (blockDim.x / 32)));
  own = sum + std::reduce(of_warp, of_warp + (threadIdx.x / 32));
}

TEST(Kernels, SharedMemoryBarriersAndShuffles) {
  constexpr int kBlock = 160;
  std::vector<int> values(3 * kBlock);
  std::ranges::generate(values, [value = 1]() mutable { return value = value * 37 % 101; });
  std::vector<int> expected(values.size());
  for (int first = 0; first < std::ssize(values); first += kBlock) {
    std::partial_sum(&values[first], &values[first] + kBlock, &expected[first]);
  }
  int total = -std::reduce(values.begin(), values.end());
  run_grid(3, kBlock, [&] { running_sums(values.data(), &total); });
  EXPECT_EQ(values, expected);
  EXPECT_EQ(total, 0);
}

TEST(Kernels, EachKindOfWarpOperation) {
  std::vector<std::vector<int64_t>> seen(32);
  run_grid(1, {8, 4}, [&] {
    const auto lane = static_cast<int>((threadIdx.y * 8) + threadIdx.x);
    // The two halves of the warp take different branches, and each shuffles among itself.
    const int in_half =
        lane < 16 ? __shfl_sync(0xffff, lane, 3) : __shfl_sync(0xffff0000, -lane, 20);
    seen[lane] = {in_half, __shfl_down_sync(~0U, lane, 3, 8), __shfl_up_sync(~0U, lane, 6, 8),
                  __shfl_xor_sync(~0U, int64_t{lane} << 40, 1) >> 40,
                  __ballot_sync(~0U, lane % 16 == 1)};
  });
  EXPECT_THAT(seen[4], ElementsAre(3, 7, 4, 5, 0x20002));
  EXPECT_THAT(seen[22], ElementsAre(-20, 22, 16, 23, 0x20002));
}

TEST(Kernels, ThreadsThatHaveReturnedAreNotWaitedFor) {
  int arrived = 0;
  int least_seen = 100;
  run_grid(1, 96, [&] {
    if (threadIdx.x >= 40) return;
    __syncwarp();
    ++arrived;
    __syncthreads();
    least_seen = std::min(least_seen, arrived);
  });
  EXPECT_EQ(least_seen, 40);
}

TEST(Kernels, LanesThatWaitAtDifferentPlacesAreAnError) {
  const auto divergent = [] { threadIdx.x == 5 ? __syncthreads() : __syncwarp(); };
  EXPECT_THAT([&] { run_grid(1, 32, divergent); },
              ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("never come")));
}

using models::kernels::Array;
using models::kernels::Shared;
using models::kernels::Span;

std::string fault_of(int blocks, int threads, const std::function<void()>& kernel) {
  try {
    run_grid(blocks, threads, kernel);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "none";
}

// Each thread writes its own word, reads its partner's, and writes its own again.
std::string fault_of_exchange(unsigned partner, void (*first)(), void (*second)()) {
  return fault_of(2, 64, [=] {
    __shared__ Shared<64> words;
    words.store<1>(threadIdx.x, {1});
    first();
    words.load<1>(threadIdx.x ^ partner);
    second();
    words.store<1>(threadIdx.x, {2});
  });
}

TEST(Kernels, RacesInsideABlock) {
  const auto block = [] { __syncthreads(); };
  const auto warp = [] { __syncwarp(); };
  const auto shuffle = [] { __shfl_xor_sync(~0U, 0, 1); };
  const auto nothing = [] {};
  EXPECT_EQ(fault_of_exchange(0, nothing, nothing), "none");
  EXPECT_EQ(fault_of_exchange(1, warp, warp), "none");
  EXPECT_EQ(fault_of_exchange(32, block, block), "none");
  EXPECT_THAT(fault_of_exchange(1, shuffle, warp), HasSubstr("a race: it reads"));
  EXPECT_THAT(fault_of_exchange(1, warp, shuffle), HasSubstr("a race: it writes"));
  EXPECT_THAT(fault_of_exchange(32, block, warp), HasSubstr("has a race"));
  EXPECT_THAT(fault_of_exchange(32, warp, block), HasSubstr("has written before a barrier"));
}

// The writer is also the last to read, which must not hide the other readers.
TEST(Kernels, ARaceWithOneOfManyReaders) {
  for (const unsigned threads : {32, 64}) {
    const auto kernel = [=] {
      __shared__ Shared<1> word;
      if (threadIdx.x == 0) word.store<1>(0, {1});
      __syncthreads();
      word.load<1>(0);
      if (threads > 32) __syncwarp();
      if (threadIdx.x == threads - 1) word.store<1>(0, {2});
    };
    EXPECT_THAT(fault_of(1, threads, kernel), HasSubstr("a race: it writes")) << threads;
  }
}

TEST(Kernels, SharedMemoryDoesNotLastFromBlockToBlock) {
  const auto kernel = [] {
    __shared__ Shared<1> word;
    if (blockIdx.x == 0) word.store<1>(0, {1});
    word.load<1>(0);
  };
  EXPECT_THAT(fault_of(2, 1, kernel), HasSubstr("in block 1 reads shared memory that no thread"));
}

TEST(Kernels, AccessesOutOfRangeOrMisaligned) {
  alignas(16) std::array<float, 10> values{};
  const Array array{values.data(), sizeof values};
  const auto load = [&](int at) { return fault_of(1, 1, [&] { Span<float>(array, 0).load(at); }); };
  EXPECT_EQ(load(4), "none");
  EXPECT_THAT(load(8), HasSubstr("outside"));
  EXPECT_THAT(load(-4), HasSubstr("outside"));
  EXPECT_THAT(load(2), HasSubstr("misaligned"));
}

TEST(Kernels, FastInstructionsErrAsMuchAsTheyMay) {
  std::set<int> errors;
  for (int step = 1; step < 200; ++step) {
    const float x = static_cast<float>(step) / -7.25F;
    errors.insert(std::bit_cast<int>(models::kernels::fast_exp2(x)) -
                  std::bit_cast<int>(std::exp2(x)));
  }
  EXPECT_THAT(errors, ElementsAre(-2, -1, 0, 1, 2));
  EXPECT_EQ(models::kernels::fast_exp2(-127), 0);
}

TEST(Accesses, OverlapExactlyWhenTheyShareAByte) {
  static std::array<char, 1024> memory;
  std::mt19937 random(0);  // NOLINT(*-random-generator-seed): the test must repeat
  const auto draw = [&] {
    const size_t first = random() % 60;
    Access access{&memory[first], 1 + (random() % 4), false};
    std::set<size_t> bytes;
    for (size_t byte = 0; byte < access.run_bytes; ++byte) bytes.insert(first + byte);
    for (const size_t stride : {random() % 10, 10 + (random() % 30)}) {
      const size_t size = 1 + (random() % 4);
      access.repeat(size, stride);
      for (const size_t byte : std::set(bytes)) {
        for (size_t index = 0; index < size; ++index) bytes.insert(byte + (index * stride));
      }
    }
    return std::pair(access, bytes);
  };
  int overlapping = 0;
  for (int round = 0; round < 2000; ++round) {
    const auto one = draw();
    const auto other = draw();
    const bool share =
        std::ranges::any_of(one.second, [&](size_t byte) { return other.second.contains(byte); });
    ASSERT_EQ(one.first.overlaps(other.first), share) << "round " << round;
    overlapping += share ? 1 : 0;
  }
  EXPECT_THAT(overlapping, ::testing::AllOf(::testing::Gt(500), ::testing::Lt(1500)));
}

}  // namespace
}  // namespace lockstep::simulator
