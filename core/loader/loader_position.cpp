#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/batch_plan.h>
#include <lockstep/core/tensors/across_ranks.h>
#include <lockstep/core/tensors/generators.h>
#include <lockstep/core/tensors/random_state.h>

namespace lockstep::detail {
namespace {

// Collective. Ranks whose generators are in the same state get seeds of their own here.
BatchPlan agree_on_plan(const ProcessGroup& group, std::optional<size_t> size,
                        const torch::data::DataLoaderOptions& options, bool shuffle,
                        std::optional<AnySampler> sampler, Site site) {
  if (options.batch_size() == 0)
    throw std::invalid_argument("make_data_loader needs a batch size of at least 1.");
  if (!size && !sampler)
    throw std::invalid_argument("make_data_loader needs a dataset with a size().");
  // The batches of the user's sampler are drawn in collectives, so the ranks must prefetch alike.
  const size_t in_flight =
      sampler && options.workers() > 0 ? options.max_jobs().value_or(2 * options.workers()) : 0;
  require_same(
      group.communicator(), {.operation = "make_data_loader", .site = site},
      {{"the loader",
        fmt::format("over {} samples in batches of {}", size.value_or(0), options.batch_size()),
        fmt::format("{} batches ahead", in_flight)}},
      "Give every rank the whole dataset, and the same options.");

  // With the user's sampler, a copy of the generator leaves rank 0 the draws of one process.
  const at::Generator& generator = at::globalContext().defaultGenerator(at::kCPU);
  const auto own = at::randint(INT64_MAX, {}, sampler ? generator.clone() : generator, at::kLong)
                       .item<int64_t>();
  const auto [seed] = wire::read<uint64_t>(group.all_gather(wire::pack(own), site)[0]);
  if (group.rank() > 0 && std::cmp_equal(own, seed)) group.seed_per_rank(seed);
  return {group,
          static_cast<int64_t>(size.value_or(0)),
          {static_cast<int64_t>(options.batch_size()), shuffle, seed, options.drop_last()},
          std::move(sampler),
          site};
}

// Collective. It ignores a tensor that changes from one read to the next.
void require_same_datasets(const ProcessGroup& group, size_t samples,
                           const LoaderPosition::ReadSamples& read, Site site) {
  if (group.size() == 1 || samples == 0) return;
  constexpr uint64_t kVaries = 0;
  Indices indices(std::min<size_t>(samples, 16));
  for (size_t index = 0; index < indices.size(); ++index)
    indices[index] = index * samples / indices.size();
  // With the same seed on every rank, random augmentation is the same too.
  const auto read_checksums = [&] {
    const Scope generators = borrow_generators(group.device());
    RandomState::seed(group.device(), 0);
    std::vector<at::Tensor> tensors;
    for (const at::Tensor& tensor : read(indices)) {
      if (tensor.defined()) tensors.push_back(tensor.to_dense().cpu());
    }
    return checksums(tensors);
  };
  std::vector<uint64_t> own;
  try {
    const Scope slow = group.slow_section("reading samples to compare the datasets", site);
    own = read_checksums();
    const std::vector<uint64_t> again = read_checksums();
    for (size_t index = 0; index < own.size(); ++index) {
      if (index >= again.size() || again[index] != own[index]) own[index] = kVaries;
    }
  } catch (const std::exception&) {
    own.clear();  // The loader throws again if it ever needs that sample.
  }
  const auto all = group.all_gather(wire::pack(own), site);
  const auto agree = [](uint64_t one, uint64_t other) {
    return one == other || one == kVaries || other == kVaries;
  };
  const auto [first] = wire::read<std::vector<uint64_t>>(all[0]);
  for (int rank = 1; rank < group.size(); ++rank) {
    const auto [theirs] = wire::read<std::vector<uint64_t>>(all[rank]);
    if (first.size() != theirs.size() || std::ranges::equal(first, theirs, agree)) continue;
    group.communicator().throw_everywhere<std::invalid_argument>(
        fmt::format("the dataset of {} has other samples on rank {} than on rank 0, "
                    "so held-out samples may end up in training. Make any random split before the "
                    "first loader and after torch::manual_seed, or with a generator of its own.",
                    describe({.operation = "the loader", .site = site}), rank));
  }
}

}  // namespace

LoaderPosition::LoaderPosition(const ProcessGroup& group, std::optional<size_t> samples,
                               const torch::data::DataLoaderOptions& options, bool shuffle,
                               std::optional<AnySampler> sampler, const ReadSamples& read,
                               Site site)
    : plan_(agree_on_plan(group, samples, options, shuffle, std::move(sampler), site)) {
  require_same_datasets(group, samples.value_or(0), read, site);
}

Scope LoaderPosition::begin_epoch() {
  paused_ = false;
  requested_ = 0;
  if (!std::exchange(resuming_, false) || handed_out_ == 0) {
    if (handed_out_ > 0) end_epoch();
    ahead_.clear();
    exhausted_ = false;
    plan_.begin_epoch();
  }
  return plan_.begin_loop();
}

std::optional<Indices> LoaderPosition::next_request() {
  if (paused_) return {};
  if (requested_ == ahead_.size()) {
    Indices batch = exhausted_ ? Indices() : plan_.draw(epoch_, handed_out_ + std::ssize(ahead_));
    exhausted_ = batch.empty();
    if (exhausted_) return {};
    ahead_.push_back(std::move(batch));
  }
  const Indices& batch = ahead_[requested_++];
  const Share share = plan_.share(std::ssize(batch));
  return Indices(batch.begin() + share.begin, batch.begin() + share.begin + share.size);
}

void LoaderPosition::hand_out() {
  if (resuming_) {
    throw std::invalid_argument(
        "a checkpoint was loaded in the middle of a pass over the loader. Start a new pass.");
  }
  batch_size_ = std::ssize(ahead_.front());
  plan_.hand_out(batch_size_);
  ahead_.pop_front();
  --requested_;
  ++handed_out_;
}

void LoaderPosition::end_epoch() {
  ++epoch_;
  handed_out_ = 0;
  plan_.complete_loop();
}

at::Tensor LoaderPosition::own_rows(const at::Tensor& rows) const {
  if (rows.dim() == 0 || rows.size(0) != batch_size_) {
    throw std::invalid_argument(c10::str("own_rows got a tensor of ", rows.sizes(),
                                         ", but the batch has ", batch_size_,
                                         " samples. Give it loader->batch_size() rows."));
  }
  const Share share = plan_.share(batch_size_);
  return rows.narrow(0, share.begin, share.size);
}

void LoaderPosition::checkpoint(Archive& archive) {
  archive.field("epoch", epoch_);
  archive.field("batch", handed_out_);
  if (archive.loading()) ahead_.clear();
  // Each prefetched batch is stored as its length and then its indices.
  std::vector<int64_t> stored;
  for (const Indices& batch : ahead_) {
    stored.push_back(std::ssize(batch));
    stored.insert(stored.end(), batch.begin(), batch.end());
  }
  archive.optional_field("ahead", stored);
  if (archive.loading()) {
    for (auto next = stored.begin(); next != stored.end(); next += 1 + *next)
      ahead_.emplace_back(next + 1, next + 1 + *next);
    exhausted_ = plan_.ended_with_joined_tail(handed_out_ + std::ssize(ahead_));
    paused_ = resuming_ = true;
  }
  archive.optional_field("exhausted", exhausted_);
  plan_.checkpoint(archive, handed_out_ + std::ssize(ahead_));
}

}  // namespace lockstep::detail
