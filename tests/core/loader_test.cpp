#include "support/testing.h"

namespace lockstep::test {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;
using Batches = std::vector<std::vector<int64_t>>;

struct Numbers : torch::data::Dataset<Numbers> {
  explicit Numbers(size_t count) : count(count) {}
  torch::data::Example<> get(size_t index) override {
    return {torch::zeros({2}), torch::tensor(static_cast<int64_t>(index))};
  }
  std::optional<size_t> size() const override { return count; }

  size_t count;
};

auto stacked(size_t count) { return Numbers(count).map(torch::data::transforms::Stack<>()); }

// The global batches of one epoch, or of its start.
template <class Loader>
Batches epoch_of(
    Loader& loader, size_t most = SIZE_MAX, const std::function<void()>& at_the_end = [] {}) {
  Batches batches;
  for (auto& batch : loader) {
    EXPECT_EQ(batch.data.size(1), 2);
    const int64_t size = batch.data.size(0);
    EXPECT_LE(group().reduce(size, Reduce::max) - group().reduce(size, Reduce::min), 1);
    const Tensor all = torch::cat(group().all_gather(group().to_device(batch).target)).cpu();
    batches.emplace_back(all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel());
    if (batches.size() < most) continue;
    at_the_end();
    break;
  }
  return batches;
}

TEST(Loader, EachEpochHasEverySampleOnceInANewOrder) {
  const auto loader =
      make_data_loader(group(), stacked(23), torch::data::DataLoaderOptions(5).workers(2));
  epoch_of(*loader, 1);
  const Batches first = epoch_of(*loader);
  EXPECT_NE(first, epoch_of(*loader));
  std::vector<int64_t> seen;
  for (const auto& batch : first) seen.insert(seen.end(), batch.begin(), batch.end());
  std::vector<int64_t> all(23);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_THAT(seen, UnorderedElementsAreArray(all));
}

TEST(Loader, AShortTailIsABatchOfItsOwnOnAnyNumberOfRanks) {
  using torch::data::samplers::SequentialSampler;
  const Batches expected{{0, 1, 2}, {3, 4, 5}, {6}};
  EXPECT_EQ(epoch_of(*make_data_loader<SequentialSampler>(group(), stacked(7), 3)), expected);
  EXPECT_EQ(epoch_of(*make_data_loader<SequentialSampler>(
                group(), stacked(7), torch::data::DataLoaderOptions(3).drop_last(true))),
            (Batches{{0, 1, 2}, {3, 4, 5}}));
}

// Such a checkpoint is from a release whose loader joined a short tail to the batch before it.
TEST(Loader, DoesNotRepeatATailThatAStoredRunHadJoined) {
  if (ranks() == 1) GTEST_SKIP() << "no tail was joined on one rank";
  struct Stored {
    void checkpoint(Archive& archive) {
      int64_t zero = 0;
      archive.field("epoch", zero);
      archive.field("seed", zero);
      archive.field("batch", handed_out);
      archive.field("ahead", ahead);
    }
    int64_t handed_out;
    std::vector<int64_t> ahead;
  };
  const auto rest_after = [](Stored stored) {
    const auto folder = scratch_folder();
    {
      Checkpoints old(group(), folder);
      old.track("loader", stored);
      old.save(1);
      old.wait();
    }
    const auto loader =
        make_data_loader<torch::data::samplers::SequentialSampler>(group(), stacked(7), 3);
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("loader", *loader);
    checkpoints.resume();
    return epoch_of(*loader);
  };
  EXPECT_EQ(rest_after({1, {}}), (Batches{{3, 4, 5}, {6}}));
  EXPECT_EQ(rest_after({1, {4, 3, 4, 5, 6}}), (Batches{{3, 4, 5, 6}}));
  EXPECT_EQ(rest_after({2, {}}), Batches());
}

TEST(Loader, ARankWithoutSamplesGetsZeroRows) {
  EXPECT_THAT(epoch_of(*make_data_loader(group(), stacked(1), 4)), ElementsAre(ElementsAre(0)));
  const auto unstacked = make_data_loader(group(), Numbers(1), 4);
  EXPECT_EQ(unstacked->begin()->size(), rank() == 0 ? 1 : 0);
}

TEST(Loader, PinsForAGpuWhatItCanSeeAndPassesOverTheRest) {
  struct Opaque {
    std::vector<int> tensors() const { return {}; }
  };
  using Sample = std::tuple<Tensor, Opaque, std::filesystem::path>;
  struct Mixed : torch::data::Dataset<Mixed, Sample> {
    Sample get(size_t /*index*/) override { return {torch::ones({1}).expand({3}), {}, "a.png"}; }
    std::optional<size_t> size() const override { return 6; }
  };
  const auto loader =
      make_data_loader(group(), Mixed(), torch::data::DataLoaderOptions(6).workers(1));
  EXPECT_EQ(std::get<0>(loader->begin()->at(0)).is_pinned(), group().device().is_cuda());
}

TEST(Loader, RanksThatWereSeededAlikeDrawDifferently) {
  torch::manual_seed(0);
  const auto loader = make_data_loader(group(), stacked(4), 4);
  const auto draws = group().all_gather(std::to_string(torch::rand({}).item<double>()));
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), draws.size());
}

/// Draws with replacement as it goes, and cannot save its state.
struct WeightedSampler : torch::data::samplers::Sampler<> {
  void reset(std::optional<size_t> /*new_size*/ = {}) override { left = 11; }
  std::optional<std::vector<size_t>> next(size_t batch_size) override {
    const int64_t count = std::min<int64_t>(left, static_cast<int64_t>(batch_size));
    if (count == 0) return {};
    left -= count;
    const Tensor drawn = torch::arange(9.0).multinomial(count, /*replacement=*/true);
    return std::vector<size_t>(drawn.data_ptr<int64_t>(), drawn.data_ptr<int64_t>() + count);
  }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

  int64_t left = 0;
};

/// Shuffles when it is reset, and cannot save its state either.
struct ForgetfulSampler : torch::data::samplers::RandomSampler {
  using RandomSampler::RandomSampler;
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
};

template <class Check>
void for_each_sampler(const Check& check) {
  for (const size_t workers : {0, 2}) {
    const auto options = torch::data::DataLoaderOptions(2).workers(workers);
    check([] { return torch::data::samplers::RandomSampler(9); }, options);
    check([] { return ForgetfulSampler(9); }, options);
    check([] { return WeightedSampler(); }, options);
  }
}

TEST(Loader, WithASamplerHasTheBatchesOfLibTorchsLoader) {
  for_each_sampler([](const auto& sampler, torch::data::DataLoaderOptions options) {
    for (const bool drops : {false, true}) {
      torch::manual_seed(3);
      const auto stock =
          torch::data::make_data_loader(stacked(9), sampler(), options.drop_last(drops));
      std::vector<Batches> expected(2);
      for (Batches& epoch : expected) {
        for (const auto& batch : *stock) {
          const int64_t* const first = batch.target.template data_ptr<int64_t>();
          epoch.emplace_back(first, first + batch.target.numel());
        }
      }
      torch::manual_seed(3);
      const auto loader = make_data_loader(group(), stacked(9), sampler(), options);
      for (const Batches& epoch : expected) EXPECT_EQ(epoch_of(*loader), epoch);
    }
  });
}

TEST(Loader, WithASamplerGoesOnWhereACheckpointLeftOff) {
  for_each_sampler([](const auto& sampler, const torch::data::DataLoaderOptions& options) {
    const auto folder = scratch_folder();
    std::vector<Batches> tails;
    for (const int seed : {0, 1}) {
      torch::manual_seed(seed);
      const auto loader = make_data_loader(group(), stacked(9), sampler(), options);
      Checkpoints checkpoints(group(), folder);
      checkpoints.track("loader", *loader);
      Batches& tail = tails.emplace_back();
      const bool resumed = checkpoints.resume().has_value();
      for (int64_t count = resumed ? 1 : 0; loader->epoch() < 2;) {
        for (const auto& batch : *loader) {
          if (count++ == 0) checkpoints.save(1);
          if (count > 1)
            tail.push_back({loader->batch_size(), batch.target.sum().template item<int64_t>()});
        }
      }
      checkpoints.wait();
    }
    EXPECT_EQ(tails[1], tails[0]);
  });
}

TEST(Loader, RefusesASamplerThatSplitsTheDataItself) {
  const torch::data::samplers::DistributedRandomSampler sampler(9, 2, 0);
  EXPECT_THAT(error_of([&] { make_data_loader(group(), stacked(9), sampler, 4); }),
              HasSubstr("a DistributedSampler would leave most of the data out"));
}

TEST(Loader, GoesOnWhereACheckpointLeftOff) {
  const auto folder = scratch_folder();
  const auto run = [&](int seed, const auto& work) {
    torch::manual_seed(seed);
    const auto loader =
        make_data_loader(group(), stacked(24), torch::data::DataLoaderOptions(6).workers(2));
    Checkpoints checkpoints(group(), folder);
    checkpoints.track("loader", *loader);
    checkpoints.resume();
    return work(*loader, checkpoints);
  };
  const Batches second_epoch =
      run(0, [](auto& loader, Checkpoints&) { return epoch_of(loader), epoch_of(loader); });
  Batches resumed = run(0, [](auto& loader, Checkpoints& checkpoints) {
    return epoch_of(loader), epoch_of(loader, 1, [&] { checkpoints.save(5), checkpoints.wait(); });
  });
  const Batches rest = run(1, [](auto& loader, Checkpoints&) { return epoch_of(loader); });
  resumed.insert(resumed.end(), rest.begin(), rest.end());
  EXPECT_EQ(resumed, second_epoch);
}

}  // namespace
}  // namespace lockstep::test
