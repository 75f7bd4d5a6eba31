#include "micro_batches.h"

#include <fmt/format.h>

namespace lockstep::trainer {

std::vector<data::Batch> micro_batches_of(const Task& task, const data::Batch& loaded,
                                          const std::function<Step()>& make_step) {
  if (!task.make_micro_batches) return {loaded};
  Step step = make_step();
  std::vector<data::Batch> batches = task.make_micro_batches(loaded, step);
  if (batches.empty())
    throw std::logic_error(
        "make_micro_batches has to make one at least, which may have zero rows.");
  for (data::Batch& batch : batches) batch.ends_step = &batch == &batches.back();
  return batches;
}

at::Tensor seeds_of_samples(const RunContext& run, const data::Batch& batch, int64_t step) {
  std::vector<int64_t> seeds = batch.indices;
  for (int64_t& each : seeds) {
    each = static_cast<int64_t>(
        data::mix_seeds({run.seed(), static_cast<uint64_t>(step), static_cast<uint64_t>(each)}));
  }
  return at::tensor(seeds, at::kLong);
}

data::LoaderOptions loader_options(const RunContext& run) {
  const Settings& settings = run.settings;
  return {.batch_size = settings.train.batch_size,
          .micro_batch_size =
              run.task->make_micro_batches ? std::nullopt : settings.train.micro_batch_size,
          .shuffle = false,
          .seed = static_cast<uint64_t>(settings.seed),
          .workers = settings.data.workers,
          .skip_unreadable = true};
}

MicroBatches::MicroBatches(const RunContext& run, const data::Dataset& dataset,
                           const data::LoaderOptions& options, int64_t steps_done,
                           std::optional<int64_t> last_step)
    : run_(run),
      loader_(run.group(), dataset, options),
      last_step_(last_step.value_or(loader_.steps_per_epoch())) {
  loader_.seek(steps_done, last_step_);
}

MicroBatches MicroBatches::for_training(const RunContext& run, int64_t steps_done) {
  data::LoaderOptions options = loader_options(run);
  options.shuffle = run.settings.data.shuffle;
  options.drop_last = run.settings.train.drop_last;
  return {run, *run.task->train, options, steps_done, run.total_steps()};
}

MicroBatches MicroBatches::for_validation(const RunContext& run) {
  return {run, *run.task->val, loader_options(run), 0, {}};
}

data::Batch MicroBatches::next() {
  data::Batch batch = loader_.next();
  for (const std::string& fault : batch.unreadable) {
    if (run_.settings.data.skip_unreadable == 0) {
      throw std::invalid_argument(
          fault +
          " Mend or remove it, or set data.skip_unreadable. `trainer check` lists all such files.");
    }
    run_.job.terminal.log(fmt::format("[rank {}] warning: skipped {}", run_.group().rank(), fault));
    ++unreadable_;
  }
  return batch;
}

void MicroBatches::check_unreadable() {
  const int64_t limit = run_.settings.data.skip_unreadable;
  if (limit == 0) return;
  if (const int64_t all = run_.group().reduce(unreadable_); all > limit) {
    run_.group().together([&] {
      run_.config().refuse(
          "data.skip_unreadable",
          fmt::format("{} samples of one epoch could not be read, which is more than "
                      "{}. Mend them, or raise the limit.",
                      all, limit));
    });
  }
  if (loader_.steps_done() % loader_.steps_per_epoch() == 0) unreadable_ = 0;
}

}  // namespace lockstep::trainer
