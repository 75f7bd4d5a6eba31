#include "loader.h"

#include <lockstep/comm/communicator.h>
#include <lockstep/core/batch_plan.h>
#include <lockstep/data/prefetch.h>

namespace lockstep::data {

class Loader::State {
 public:
  State(ProcessGroup group, const Dataset& dataset, const LoaderOptions& options)
      : group_(std::move(group)),
        dataset_(dataset),
        options_(options),
        plan_(group_, dataset.size(),
              {options.batch_size, options.shuffle, options.seed, options.drop_last}) {
    if (steps_per_epoch() == 0)
      throw std::invalid_argument(
          "the dataset has no samples, or with drop_last too few for a batch.");
    if (options.micro_batch_size.value_or(1) < 1 || options.workers.value_or(0) < 0)
      throw std::invalid_argument(
          "a loader needs a micro_batch_size above 0, and no negative workers.");
  }

  int64_t steps_per_epoch() const { return plan_.batches_per_epoch(); }
  int64_t steps_done() const { return handed_out_.step; }

  void seek(int64_t steps_done, std::optional<int64_t> last_step) {
    prefetcher_.reset();
    requested_ = handed_out_ = {steps_done, 0};
    last_step_ = last_step;
  }

  void checkpoint(Archive& archive) {
    int64_t steps = steps_done();
    archive.field("steps_done", steps);
    if (archive.loading()) seek(steps, last_step_);
  }

  Batch next() {
    if (last_step_ && steps_done() >= *last_step_)
      throw std::invalid_argument("the loader is past the last step that `seek` gave it.");
    if (!prefetcher_)
      prefetcher_.emplace(dataset_, [this] { return request(); }, group_.device(), workers());
    plan_.hand_out(batch_size(handed_out_.step), handed_out_.micro_batch,
                   micro_batches(handed_out_.step));
    advance(handed_out_);
    Batch batch = prefetcher_->next();
    batch.ends_step = handed_out_.micro_batch == 0;
    if (batch.unreadable.empty() || options_.skip_unreadable) return batch;
    throw std::invalid_argument(batch.unreadable[0] +
                                " Mend or remove it, or set skip_unreadable.");
  }

 private:
  /// Both count from 0.
  struct Position {
    int64_t step = 0;
    int64_t micro_batch = 0;
  };

  int workers() const {
    if (options_.workers) return *options_.workers;
    // Not LibTorch's thread count, which torchrun sets to 1.
    if (dataset_.needs_decoding()) return group_.communicator().cores;
    return group_.device().is_cpu() ? 0 : 1;
  }

  int64_t batch_size(int64_t step) const {
    const int64_t left = dataset_.size() - (step % steps_per_epoch() * options_.batch_size);
    return std::min(options_.batch_size, left);
  }

  int64_t micro_batches(int64_t step) const {
    const int64_t largest = share_of(batch_size(step), 0, group_.size()).size;
    const int64_t limit = options_.micro_batch_size.value_or(largest);
    return (largest + limit - 1) / limit;
  }

  void advance(Position& position) const {
    if (++position.micro_batch == micro_batches(position.step)) position = {position.step + 1, 0};
  }

  std::optional<Request> request() {
    if (last_step_ && requested_.step >= *last_step_) return {};
    const auto [epoch, index] = std::div(requested_.step, steps_per_epoch());
    const std::vector<size_t> batch = plan_.draw(epoch, index);
    const Share own =
        plan_.share(std::ssize(batch), requested_.micro_batch, micro_batches(requested_.step));
    const auto indices = std::span(batch).subspan(own.begin, own.size);
    advance(requested_);
    return Request{.indices = {indices.begin(), indices.end()},
                   .seed = options_.seed,
                   .epoch = epoch,
                   .step_indices = {batch.begin(), batch.end()}};
  }

  ProcessGroup group_;
  const Dataset& dataset_;
  LoaderOptions options_;
  lockstep::detail::BatchPlan plan_;
  Scope loop_ = plan_.begin_loop();
  Position requested_;
  Position handed_out_;
  std::optional<int64_t> last_step_;
  std::optional<Prefetcher> prefetcher_;
};

Loader::Loader(ProcessGroup group, const Dataset& dataset, const LoaderOptions& options)
    : state_(std::make_unique<State>(std::move(group), dataset, options)) {}

Loader::~Loader() = default;

int64_t Loader::steps_per_epoch() const { return state_->steps_per_epoch(); }
int64_t Loader::steps_done() const { return state_->steps_done(); }
Batch Loader::next() { return state_->next(); }
void Loader::checkpoint(Archive& archive) { state_->checkpoint(archive); }

void Loader::seek(int64_t steps_done, std::optional<int64_t> last_step) {
  state_->seek(steps_done, last_step);
}

}  // namespace lockstep::data
