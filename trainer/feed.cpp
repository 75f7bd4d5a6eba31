#include "feed.h"

#include <iostream>

#include <fmt/format.h>

#include <lockstep/comm/communicator.h>

namespace lockstep::trainer {

int loader_workers(const Run& run) {
  if (run.config.data.workers) return static_cast<int>(*run.config.data.workers);
  // Not LibTorch's thread count, which torchrun sets to 1.
  if (run.config.data.format == "image_folder") return run.group.communicator().cores;
  return run.group.device().is_cpu() ? 0 : 1;
}

Feed::Feed(const Run& run, const data::Dataset& dataset, SamplerOptions options, int64_t steps_done,
           int64_t last_step)
    : run_(run),
      samples_(dataset.size()),
      sampler_(samples_, options),
      last_step_(last_step > 0 ? last_step : sampler_.batches_per_epoch()),
      next_step_(steps_done + 1),
      prefetcher_(dataset, [this] { return request(); }, run.group.device(), loader_workers(run)) {}

Feed Feed::for_training(const Run& run, int64_t steps_done) {
  const Config& config = run.config;
  return {run,
          *run.task->train,
          {config.train.batch_size, config.data.shuffle, static_cast<uint64_t>(config.seed),
           config.train.drop_last},
          steps_done,
          run.total_steps()};
}

Feed Feed::for_validation(const Run& run) {
  return {run, *run.task->val, {.batch_size = run.config.train.batch_size, .shuffle = false}, 0, 0};
}

int64_t Feed::micro_batches(int64_t step) const {
  const Config::Train& train = run_.config.train;
  const int64_t before = (step - 1) % sampler_.batches_per_epoch() * train.batch_size;
  const int64_t largest =
      share_of(std::min(train.batch_size, samples_ - before), 0, run_.group.size()).size;
  const int64_t limit = train.micro_batch_size.value_or(largest);
  return (largest + limit - 1) / limit;
}

std::optional<data::Request> Feed::request() {
  if (next_step_ > last_step_) return {};
  const auto [epoch, index] = std::div(next_step_ - 1, sampler_.batches_per_epoch());
  const auto batch = sampler_.batch(epoch, index);
  const Share own = share_of(std::ssize(batch), run_.group.rank(), run_.group.size());
  const Share micro = share_of(own.size, next_micro_batch_, micro_batches(next_step_));
  const auto indices = batch.subspan(own.begin + micro.begin, micro.size);
  if (++next_micro_batch_ == micro_batches(next_step_)) {
    next_micro_batch_ = 0;
    ++next_step_;
  }
  return data::Request{
      {indices.begin(), indices.end()}, static_cast<uint64_t>(run_.config.seed), epoch};
}

data::Batch Feed::next() {
  data::Batch batch = prefetcher_.next();
  for (const std::string& fault : batch.unreadable) {
    if (run_.config.data.skip_unreadable == 0) {
      throw std::invalid_argument(
          fault +
          " Mend or remove it, or set data.skip_unreadable. `trainer check` lists all such files.");
    }
    std::cerr << fmt::format("[rank {}] skipped {}\n", run_.group.rank(), fault);
    ++unreadable_;
  }
  return batch;
}

void Feed::check_unreadable(int64_t step) {
  const int64_t limit = run_.config.data.skip_unreadable;
  if (limit == 0) return;
  if (const int64_t all = run_.group.reduce(unreadable_); all > limit) {
    run_.group.together([&] {
      run_.config.refuse("data.skip_unreadable",
                         fmt::format("{} images of one epoch could not be read, which is more than "
                                     "{}. Mend them, or raise the limit.",
                                     all, limit));
    });
  }
  if (step % sampler_.batches_per_epoch() == 0) unreadable_ = 0;
}

}  // namespace lockstep::trainer
