#include <fmt/format.h>

#include <lockstep/trainer/feed.h>

namespace lockstep::trainer {
namespace {

// Collective. The ranks share the reading out.
std::vector<std::string> unreadable_in(const Run& run, const data::Dataset& dataset) {
  constexpr int64_t kAtOnce = 16;
  const Scope slow = run.group.slow_section("reading every sample");
  const Share share = share_of(dataset.size(), run.group.rank(), run.group.size());
  int64_t asked = 0;
  const auto requests = [&]() -> std::optional<data::Request> {
    data::Request request;
    while (asked < share.size && std::ssize(request.indices) < kAtOnce)
      request.indices.push_back(share.begin + asked++);
    return request.indices.empty() ? std::nullopt : std::optional(request);
  };
  data::Prefetcher prefetcher(dataset, requests, at::kCPU, loader_workers(run));
  std::string own;
  for (int64_t done = 0; done < share.size; done += kAtOnce) {
    for (const std::string& fault : prefetcher.next().unreadable) own += fault + '\0';
  }
  std::vector<std::string> all;
  for (const std::string& faults : run.group.all_gather(own)) {
    std::istringstream stream(faults);
    for (std::string fault; std::getline(stream, fault, '\0');) all.push_back(fault);
  }
  return all;
}

}  // namespace

int check(Run& run) {
  const Task& task = *run.task;
  run.say(fmt::format("{} training and {} validation samples", task.train->size(),
                      task.val ? task.val->size() : 0));
  run.say(task.describe_data());
  run.say(fmt::format("{} steps of {} samples, {} to an epoch\n", run.total_steps(),
                      run.config.train.batch_size, run.steps_per_epoch()));
  run.on_rank_zero([&] { run.say(estimate_memory(run)); });
  if (run.config.data.format != "image_folder") return 0;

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
  run.group.together([&] {
    if (most <= run.config.data.skip_unreadable) return;
    throw std::invalid_argument(
        fmt::format("training would stop at these files. Mend or remove them, or set "
                    "data.skip_unreadable to {}.",
                    most));
  });
  return 0;
}

}  // namespace lockstep::trainer
