#include "run.h"

#include <fnmatch.h>

#include <iostream>

#include <fmt/format.h>

namespace lockstep::trainer {
namespace {

void check_data_named(const Config& config, Command command) {
  const bool trains = command == Command::train || command == Command::check;
  const bool splits = config.data.val.empty() && config.data.val_fraction > 0;
  if ((trains || splits) && config.data.train.empty())
    config.refuse("data.train", "it is not set. Name the training data.");
  if (!trains && !splits && config.data.val.empty())
    config.refuse("data.val", "it is not set. Name the data to read.");
}

// Hosts have file systems of their own, and may hold other versions of the same paths.
void check_same_everywhere(const Run& run) {
  std::map<std::string, std::string> facts = run.config.all;
  for (const auto& [key, dataset] : {std::pair{"data.train", run.task->train.get()},
                                     std::pair{"data.val", run.task->val.get()}}) {
    if (dataset != nullptr)
      facts[key] =
          fmt::format("{} samples with checksum {:x}", dataset->size(), dataset->fingerprint());
  }
  for (const char* key : {"model.weights", "data.workers"}) facts.erase(key);
  for (const auto& [key, own] : facts) {
    const auto all = run.group.all_gather(own);
    const auto other =
        std::ranges::find_if(all, [&](const std::string& value) { return value != all[0]; });
    if (other == all.end()) continue;
    run.group.together([&] {
      throw std::invalid_argument(
          fmt::format("{} is {} on rank {} but {} on rank 0. Give every host the same config and "
                      "the same files.",
                      key, *other, other - all.begin(), all[0]));
    });
  }
}

void freeze(const Run& run, Command command) {
  const bool trains = command == Command::train || command == Command::check;
  for (const std::string& pattern : run.config.model.freeze)
    check_pattern(run, "model.freeze", pattern);
  bool any_trainable = false;
  for (const auto& item : run.task->model->named_parameters()) {
    const auto fits = [&](const std::string& pattern) { return matches(pattern, item.key()); };
    if (!trains || std::ranges::any_of(run.config.model.freeze, fits))
      item.value().set_requires_grad(false);
    any_trainable |= item.value().requires_grad();
  }
  if (trains && !any_trainable) run.config.refuse("model.freeze", "it leaves nothing to train.");
}

}  // namespace

Run::Run(ProcessGroup group, const Config& config, Command command,
         const detail::ClassifierFactories& registered)
    : group(std::move(group)), config(config) {
  const Scope slow = this->group.slow_section("opening the data and building the model");
  this->group.together([&] {
    check_data_named(config, command);
    task = config.task == "classify" ? make_classify_task(config, command, registered)
                                     : make_language_task(config, command);
    freeze(*this, command);
    for (const auto& [pattern, factor] : config.optimizer.lr_scales)
      check_pattern(*this, "optimizer.lr_scales", pattern);
    if (task->train && steps_per_epoch() == 0) {
      config.refuse(
          "train.drop_last",
          fmt::format(
              "it drops all {} samples, which are fewer than a batch. Lower train.batch_size.",
              task->train->size()));
    }
    if (config.train.activation_checkpointing) checkpoint_activations(*task->model);
  });
  check_same_everywhere(*this);
  for (const std::string& note : config.notes) say(note);
  for (const std::string& note : task->notes) say(note);
}

DistributedDataParallel Run::place_model() const {
  at::globalContext().setAllowTF32CuBLAS(config.train.tf32);
  at::globalContext().setAllowTF32CuDNN(config.train.tf32);
  at::globalContext().setBenchmarkCuDNN(config.train.cudnn_benchmark);
  DataParallelOptions options{
      .sharding = sharding(),
      .bucket_bytes = static_cast<int64_t>(std::ceil(config.distributed.bucket_mb * (1 << 20))),
      .weights = task->weights};
  if (config.distributed.compression == "bf16") options.compression = at::kBFloat16;
  if (config.model.sync_batch_norm)
    group.together([&] { synchronize_batch_norm(group, *task->model); });
  DistributedDataParallel ddp(group, *task->model, options);
  task->place(group, options);
  return ddp;
}

void Run::on_rank_zero(const std::function<void()>& work) const {
  const Scope slow =
      group.slow_section("rank 0's work on the files in " + std::string(config.output));
  group.together(group.rank() == 0 ? work : [] {});
}

void Run::say(const std::string& line) const {
  if (group.rank() == 0) std::cout << line + "\n" << std::flush;
}

Sharding Run::sharding() const {
  const std::string& name = config.train.sharding;
  if (name == "full") return Sharding::full;
  return name == "none" || (name == "auto" && group.backend() == Backend::nccl)
             ? Sharding::none
             : Sharding::optimizer;
}

int64_t Run::steps_per_epoch() const {
  const int64_t batch = config.train.batch_size;
  return (task->train->size() + (config.train.drop_last ? 0 : batch - 1)) / batch;
}

int64_t Run::total_steps() const {
  return config.train.max_steps.value_or(config.train.epochs * steps_per_epoch());
}

void create_output_folder(const Config& config) {
  std::error_code error;
  std::filesystem::create_directories(config.output, error);
  if (error)
    config.refuse("output", fmt::format("cannot make the folder {}: {}.", config.output.string(),
                                        error.message()));
}

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + (pattern.ends_with('.') ? "*" : ".*")).c_str(), name.c_str(), 0) == 0;
}

void check_pattern(const Run& run, const std::string& key, const std::string& pattern) {
  const std::vector<std::string> names = run.task->model->named_parameters().keys();
  if (std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); }))
    return;
  run.config.refuse(
      key, fmt::format("\"{}\" fits no parameter. Their names go from \"{}\" to \"{}\".", pattern,
                       names.front(), names.back()));
}

void add_scores(const ProcessGroup& group, const Scores& scores, Record& record) {
  for (const auto& [name, mean] : scores) {
    const Mean::Result result = mean.reduce(group);
    record.values.emplace(name == "loss" ? record.values.begin() : record.values.end(), name,
                          result.value);
    record.count = result.count;
  }
}

}  // namespace lockstep::trainer
