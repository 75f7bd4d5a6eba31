#include <lockstep/data/loader.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

// Sample 5 cannot be read, if it is `damaged`.
struct Numbers : data::Dataset {
  int64_t size() const override { return 11; }
  data::Sample get(int64_t index, data::Random& random) const override {
    if (damaged && index == 5) throw std::invalid_argument("5 is damaged.");
    return {{"index", torch::scalar_tensor(index, at::kLong)},
            {"draw", torch::full({ragged ? index : 2}, random.uniform(0, 1))}};
  }

  bool damaged = false;
  bool ragged = false;
};

// One step's batch over all ranks, as rows of an index and its draws.
Tensor whole_batch(data::Loader& loader) {
  std::vector<Tensor> rows;
  for (bool more = true; more;) {
    const data::Batch batch = loader.next();
    EXPECT_EQ(batch["draw"].device(), group().device());
    rows.push_back(torch::cat({batch["index"].unsqueeze(1), batch["draw"]}, 1));
    more = !batch.ends_step;
  }
  return torch::cat(group().all_gather(torch::cat(rows))).cpu();
}

TEST(NamedLoader, TheRanksShareEachBatchAndSeekFindsItAgain) {
  const Numbers numbers;
  data::Loader loader(group(), numbers,
                      {.batch_size = 5, .micro_batch_size = 1, .seed = 3, .workers = 2});
  Sampler sampler(11, {.batch_size = 5, .seed = 3});
  std::vector<Tensor> batches;
  for (int64_t step = 0; step < 6; ++step) {
    const auto indices = sampler.batch(step / 3, step % 3);
    const Tensor& rows = batches.emplace_back(whole_batch(loader));
    ASSERT_EQ(rows.size(0), std::ssize(indices));
    for (int64_t row = 0; row < rows.size(0); ++row) {
      EXPECT_EQ(rows[row][0].item<int64_t>(), indices[row]);
      EXPECT_FLOAT_EQ(
          rows[row][1].item<float>(),
          (data::Request{.seed = 3, .epoch = step / 3}).random(indices[row]).uniform(0, 1));
    }
  }
  data::Loader other(group(), numbers, {.batch_size = 5, .seed = 3, .workers = 0});
  other.seek(4);
  EXPECT_TRUE(whole_batch(other).equal(batches[4]));
  EXPECT_EQ(other.steps_done(), 5);
}

TEST(NamedLoader, NamesASampleThatIsDamagedOrOfAnotherShape) {
  Numbers numbers;
  numbers.damaged = true;
  data::Loader skips(group(), numbers,
                     {.batch_size = 11, .shuffle = false, .skip_unreadable = true});
  EXPECT_EQ(whole_batch(skips).size(0), 10);
  data::Loader throws(group(), numbers, {.batch_size = 11, .shuffle = false});
  EXPECT_EQ(group().reduce(error_of([&] { throws.next(); }).starts_with("5 is damaged.") ? 1 : 0),
            1);
  numbers.ragged = true;
  EXPECT_THAT(error_of([&] { numbers.load({{1, 2}}); }), HasSubstr("1 has draw Float [1]"));
}

}  // namespace
}  // namespace lockstep::test
