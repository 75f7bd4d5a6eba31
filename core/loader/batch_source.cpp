#include "batch_source.h"

#include <lockstep/comm/communicator.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/core/checkpoint/random_state.h>

namespace lockstep::detail {
namespace {

class SeededBatches final : public BatchSource {
 public:
  SeededBatches(int64_t samples, SamplerOptions options)
      : samples_(samples), options_(options), sampler_(samples, options) {}

  int64_t batches_per_epoch() const override { return sampler_.batches_per_epoch(); }
  void begin_epoch() override {}

  Indices draw(int64_t epoch, int64_t index) override {
    if (index >= batches_per_epoch()) return {};
    const auto batch = sampler_.batch(epoch, index);
    return {batch.begin(), batch.end()};
  }

  void checkpoint(Archive& archive, int64_t /*drawn*/) override {
    archive.field("seed", options_.seed);
    if (archive.loading()) sampler_ = Sampler(samples_, options_);
  }

 private:
  int64_t samples_;
  SamplerOptions options_;
  Sampler sampler_;
};

class SampledBatches final : public BatchSource {
 public:
  SampledBatches(ProcessGroup group, int64_t samples, torch::data::DataLoaderOptions options,
                 AnySampler sampler, Site site)
      : group_(std::move(group)),
        samples_(samples),
        options_(options),
        sampler_(std::move(sampler)),
        site_(site) {}

  int64_t batches_per_epoch() const override {
    const auto size = static_cast<int64_t>(options_.batch_size());
    return (samples_ + (options_.drop_last() ? 0 : size - 1)) / size;
  }

  void begin_epoch() override {
    if (group_.rank() != 0) return;
    generator_at_reset_ = RandomState(at::kCPU);
    sampler_.reset();
  }

  Indices draw(int64_t /*epoch*/, int64_t /*index*/) override {
    Indices batch = group_.rank() == 0 ? sampler_.next(options_.batch_size()) : Indices();
    if (options_.drop_last() && batch.size() < options_.batch_size()) batch.clear();
    const Call call{.operation = "the next batch of the loader", .site = site_};
    wire::unpack(group_.communicator().gather(call, wire::pack(batch))[0], batch);
    return batch;
  }

  // Many samplers have an empty `save` and `load`, so it is first wound forward to its place.
  void checkpoint(Archive& archive, int64_t drawn) override {
    if (group_.rank() != 0) return;
    std::string bytes;
    if (!archive.loading() && sampler_.base != nullptr) {
      torch::serialize::OutputArchive saved;
      sampler_.base->save(saved);
      std::ostringstream stream;
      saved.save_to(stream);
      bytes = std::move(stream).str();
    }
    archive.field("sampler", bytes);
    archive.field("generator", generator_at_reset_);
    if (!archive.loading()) return;
    RandomState present(at::kCPU);
    const Scope go_on(nullptr, [&](void*) { present.restore(); });
    generator_at_reset_.restore();
    sampler_.reset();
    for (int64_t index = 0; index < drawn; ++index) sampler_.next(options_.batch_size());
    if (sampler_.base == nullptr || bytes.empty()) return;
    torch::serialize::InputArchive saved;
    saved.load_from(bytes.data(), bytes.size());
    sampler_.base->load(saved);
  }

 private:
  ProcessGroup group_;
  int64_t samples_;
  torch::data::DataLoaderOptions options_;
  AnySampler sampler_;
  Site site_;
  RandomState generator_at_reset_{at::kCPU};
};

// `num_replicas_` is protected, so it is reached through a pointer to a member.
struct DistributedSamplerAccess : torch::data::samplers::DistributedSampler<> {
  static constexpr auto kReplicas = &DistributedSamplerAccess::num_replicas_;
};

}  // namespace

std::unique_ptr<BatchSource> seeded_batches(const ProcessGroup& group, int64_t samples,
                                            const torch::data::DataLoaderOptions& options,
                                            bool shuffle, Site site) {
  const auto own = static_cast<uint64_t>(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>());
  uint64_t seed = 0;
  wire::unpack(group.all_gather(wire::pack(own), site)[0], seed);
  if (group.rank() > 0 && own == seed) group.seed_per_rank(seed);
  return std::make_unique<SeededBatches>(
      samples, SamplerOptions{.batch_size = static_cast<int64_t>(options.batch_size()),
                              .shuffle = shuffle,
                              .seed = seed,
                              .drop_last = options.drop_last(),
                              .smallest_batch = group.size()});
}

std::unique_ptr<BatchSource> sampled_batches(const ProcessGroup& group, int64_t samples,
                                             const torch::data::DataLoaderOptions& options,
                                             AnySampler sampler, Site site) {
  const auto* const split =
      dynamic_cast<torch::data::samplers::DistributedSampler<>*>(sampler.base);
  if (split != nullptr && split->*DistributedSamplerAccess::kReplicas > 1) {
    throw std::invalid_argument(
        "make_data_loader splits each batch over the ranks itself, so a DistributedSampler would "
        "leave most of the data out. Pass a RandomSampler or a SequentialSampler.");
  }
  // The number comes from a copy of the generator, so that rank 0 draws what one process would.
  const at::Generator copy = at::globalContext().defaultGenerator(at::kCPU).clone();
  const auto own = at::randint(INT64_MAX, {}, copy, at::kLong).item<int64_t>();
  const auto all = group.all_gather(wire::pack(own), site);
  if (group.rank() > 0 && all[group.rank()] == all[0]) group.seed_per_rank(own);
  return std::make_unique<SampledBatches>(group, samples, options, std::move(sampler), site);
}

}  // namespace lockstep::detail
