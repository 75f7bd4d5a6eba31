#include <fmt/format.h>

#include <lockstep/trainer/commands/commands.h>
#include <lockstep/trainer/commands/memory.h>
#include <lockstep/trainer/run/gather_lines.h>
#include <lockstep/trainer/run/micro_batches.h>

namespace lockstep::trainer {
namespace {

// Collective. The ranks share the reading out.
std::vector<std::string> unreadable_in(const RunContext& run, const data::Dataset& dataset) {
  const Scope slow = run.group().slow_section("reading every sample");
  // One at a time, since samples may differ in size.
  data::LoaderOptions options = loader_options(run);
  options.batch_size = run.group().size();
  data::Loader loader(run.group(), dataset, options);
  loader.seek(0, loader.steps_per_epoch());
  std::vector<std::string> own;
  while (loader.steps_done() < loader.steps_per_epoch())
    std::ranges::copy(loader.next().unreadable, std::back_inserter(own));
  return gather_lines(run.group(), own);
}

}  // namespace

int check(RunContext& run) {
  const Task& task = *run.task;
  run.say(fmt::format("{} training and {} validation samples", task.train->size(),
                      task.val ? task.val->size() : 0));
  run.say(task.describe_data());
  run.say(fmt::format("{} steps of {} samples, {} to an epoch\n", run.total_steps(),
                      run.settings.train.batch_size, run.steps_per_epoch()));
  run.on_rank_zero([&] { run.say(estimate_memory(run)); });
  if (!task.train->needs_decoding()) return 0;

  int64_t most = 0;
  int64_t total = 0;
  for (const data::Dataset* dataset : {task.train.get(), task.val.get()}) {
    if (dataset == nullptr) continue;
    const std::vector<std::string> faults = unreadable_in(run, *dataset);
    for (const std::string& fault : faults) run.say(fault);
    most = std::max(most, std::ssize(faults));
    total += std::ssize(faults);
  }
  run.say(fmt::format("{} unreadable files", total));
  run.group().together([&] {
    if (most <= run.settings.data.skip_unreadable) return;
    throw std::invalid_argument(
        fmt::format("training would stop at these files. Mend or remove them, or set "
                    "data.skip_unreadable to {}.",
                    most));
  });
  return 0;
}

}  // namespace lockstep::trainer
