#include <fmt/format.h>

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/diagnose/same_data.h>
#include <lockstep/core/loader/batch_source.h>

namespace lockstep::detail {

struct BatchPlan::State {
  // Collective.
  State(const ProcessGroup& group, std::optional<size_t> size,
        const torch::data::DataLoaderOptions& options, Site site)
      : group(group), samples(static_cast<int64_t>(size.value_or(0))), site(site) {
    if (options.batch_size() == 0) {
      throw std::invalid_argument("make_data_loader needs a batch size of at least 1.");
    }
    require_same(fmt::format("{} samples in batches of {}", samples, options.batch_size()),
                 "Give every rank the whole dataset.");
  }

  void require_same(const std::string& own, std::string_view advice) const {
    const std::string first = group.all_gather(own, site)[0];
    group.together([&] {
      if (own == first) return;
      throw std::invalid_argument(
          fmt::format("the loader has {} here but {} on rank 0. {}", own, first, advice));
    });
  }

  ProcessGroup group;
  int64_t samples;
  Site site;
  std::shared_ptr<BackwardCoordinator> coordinator = BackwardCoordinator::of(group);
  std::unique_ptr<BatchSource> source;

  int64_t epoch = 0;
  /// The batches of this epoch that have been handed out, and the size of the latest.
  int64_t handed_out = 0;
  int64_t batch_size = 0;
  /// The batches after those, as far as they have been drawn. The first few have been requested.
  std::deque<BatchSource::Indices> ahead;
  size_t requested = 0;
  bool exhausted = false;
  bool paused = false;
  bool resuming = false;
};

BatchPlan::BatchPlan(const ProcessGroup& group, std::optional<size_t> samples,
                     const torch::data::DataLoaderOptions& options, bool shuffle, Site site)
    : state_(std::make_unique<State>(group, samples, options, site)) {
  if (!samples) throw std::invalid_argument("make_data_loader needs a dataset with a size().");
  state_->source = seeded_batches(group, state_->samples, options, shuffle, site);
}

BatchPlan::BatchPlan(const ProcessGroup& group, std::optional<size_t> samples,
                     const torch::data::DataLoaderOptions& options, AnySampler sampler, Site site)
    : state_(std::make_unique<State>(group, samples, options, site)) {
  // Each batch is drawn in a collective, so the ranks have to prefetch equally far.
  const size_t prefetched =
      options.workers() > 0 ? options.max_jobs().value_or(2 * options.workers()) : 0;
  state_->require_same(fmt::format("{} batches in flight", prefetched),
                       "Give every rank the same number of workers.");
  state_->source = sampled_batches(group, state_->samples, options, std::move(sampler), site);
}

BatchPlan::~BatchPlan() { state_->coordinator->warnings().note_batch(0); }

void BatchPlan::compare_datasets(const ReadSamples& read) {
  warn_if_datasets_differ(state_->group, state_->samples, read, state_->site);
}

void BatchPlan::begin_epoch() {
  State& state = *state_;
  state.paused = false;
  state.requested = 0;
  if (std::exchange(state.resuming, false) && state.handed_out > 0) return;
  if (state.handed_out > 0) end_epoch();
  state.ahead.clear();
  state.exhausted = false;
  state.source->begin_epoch();
}

std::optional<ShareRequest> BatchPlan::next_request() {
  State& state = *state_;
  if (state.paused) return {};
  if (state.requested == state.ahead.size()) {
    if (state.exhausted) return {};
    auto batch = state.source->draw(state.epoch, state.handed_out + std::ssize(state.ahead));
    state.exhausted = batch.empty();
    if (state.exhausted) return {};
    state.ahead.push_back(std::move(batch));
  }
  const BatchSource::Indices& batch = state.ahead[state.requested++];
  const Share share = share_of(std::ssize(batch), state.group.rank(), state.group.size());
  const auto own = std::span(batch).subspan(share.begin, share.size);
  return ShareRequest{{own.begin(), own.end()}};
}

void BatchPlan::pause() { state_->paused = true; }

void BatchPlan::hand_out() {
  State& state = *state_;
  if (state.resuming) {
    throw std::invalid_argument(
        "a checkpoint was loaded in the middle of a pass over the loader. Start a new pass.");
  }
  state.batch_size = std::ssize(state.ahead.front());
  state.ahead.pop_front();
  --state.requested;
  ++state.handed_out;
  state.coordinator->warnings().note_batch(state.batch_size);
}

void BatchPlan::end_epoch() {
  ++state_->epoch;
  state_->handed_out = 0;
  state_->coordinator->warnings().note_batch(0);
}

int64_t BatchPlan::epoch() const { return state_->epoch; }
int64_t BatchPlan::batches_per_epoch() const { return state_->source->batches_per_epoch(); }
int64_t BatchPlan::batch_size() const { return state_->batch_size; }

at::Tensor BatchPlan::own_rows(const at::Tensor& rows) const {
  if (rows.dim() == 0 || rows.size(0) != batch_size()) {
    throw std::invalid_argument(c10::str("own_rows got a tensor of ", rows.sizes(),
                                         ", but the batch has ", batch_size(),
                                         " samples. Give it loader->batch_size() rows."));
  }
  const Share share = share_of(batch_size(), state_->group.rank(), state_->group.size());
  return rows.narrow(0, share.begin, share.size);
}

void BatchPlan::checkpoint(Archive& archive) {
  State& state = *state_;
  archive.field("epoch", state.epoch);
  archive.field("batch", state.handed_out);
  // Each prefetched batch is stored as its length and then its indices.
  std::vector<int64_t> ahead;
  for (const BatchSource::Indices& batch : state.ahead) {
    if (archive.loading()) break;
    ahead.push_back(std::ssize(batch));
    ahead.insert(ahead.end(), batch.begin(), batch.end());
  }
  if (!archive.loading() || archive.has("ahead")) archive.field("ahead", ahead);
  if (archive.loading()) {
    state.ahead.clear();
    for (auto next = ahead.begin(); next != ahead.end(); next += 1 + *next) {
      state.ahead.emplace_back(next + 1, next + 1 + *next);
    }
    state.exhausted = false;
    state.paused = state.resuming = true;
  }
  state.source->checkpoint(archive, state.handed_out + std::ssize(state.ahead));
}

}  // namespace lockstep::detail
