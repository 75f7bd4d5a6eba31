#include "memory.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/trainer/commands/activations.h>

namespace lockstep::trainer {
namespace {

struct Sizes {
  double parameters = 0;
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  /// The part of that which lasts from step to step.
  double optimizer_state = 0;
  double largest_tensor = 0;
  /// The parameters of the two largest neighbouring blocks, which full sharding has whole at once.
  double two_blocks = 0;
};

Sizes sizes_of(const RunContext& run) {
  const Settings& config = run.settings;
  const int moments =
      config.optimizer.name == "adamw" ? 2 : static_cast<int>(config.optimizer.momentum > 0);
  Sizes sizes;
  std::set<const void*> seen;
  for (const at::Tensor& parameter : run.task->model->parameters()) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    const auto bytes = static_cast<double>(parameter.nbytes());
    const auto elements = static_cast<double>(parameter.numel());
    sizes.parameters += elements;
    sizes.weights += bytes;
    sizes.largest_tensor = std::max(sizes.largest_tensor, bytes);
    if (!parameter.requires_grad()) continue;
    sizes.gradients += bytes;
    // 16-bit weights have a master, and their gradients are widened for the step.
    sizes.optimizer += 4 * elements * (moments + (parameter.itemsize() == 2 ? 2 : 0));
    sizes.optimizer_state += 4 * elements * (moments + (parameter.itemsize() == 2 ? 1 : 0));
  }
  double before = 0;
  for (const auto& [name, block] : ModelView(*run.task->model).blocks()) {
    double bytes = 0;
    for (const auto& [member, parameter] : ModelView(block).parameters())
      bytes += static_cast<double>(parameter.nbytes());
    sizes.two_blocks = std::max(sizes.two_blocks, std::exchange(before, bytes) + bytes);
  }
  return sizes;
}

double reference_bytes(const Task& task) {
  if (!task.reference) return 0;
  std::map<const void*, size_t> once;
  for (const at::Tensor& parameter : task.reference->parameters())
    once[parameter.unsafeGetTensorImpl()] = parameter.nbytes();
  double bytes = 0;
  for (const auto& [tensor, size] : once) bytes += static_cast<double>(size);
  return bytes;
}

}  // namespace

std::string estimate_memory(const RunContext& run) {
  const Settings& config = run.settings;
  const Sizes sizes = sizes_of(run);
  const int ranks = run.group().size();
  const int64_t share =
      share_of(std::min(config.train.batch_size, run.task->train->size()), 0, ranks).size;
  // A task that makes its own micro-batches may make several rows of one sample.
  const int64_t limit = config.train.micro_batch_size.value_or(share);
  const int64_t rows = run.task->make_micro_batches ? limit : std::min(share, limit);
  const std::optional<int64_t> counted = run.task->activation_bytes(rows);
  const auto activations = static_cast<double>(counted ? *counted : measure_activations(run, rows));
  const double reference = reference_bytes(*run.task);
  const double average =
      run.config().get<std::optional<double>>("train.ema_decay") ? 4 * sizes.parameters : 0;

  std::string table = fmt::format(
      "{:.0f} parameters. Estimated peak memory of each of {} ranks, in MiB, for {} samples at "
      "once:\n"
      "{:<10} {:>9} {:>10} {:>10} {:>12} {:>9} {:>11} {:>9}\n",
      sizes.parameters, ranks, rows, "sharding", "weights", "gradients", "optimizer", "activations",
      "passing", "checkpoint", "total");
  // A gradient is born outside its bucket, and a tied one twice.
  const double fresh =
      sizes.gradients > 0 ? 2 * sizes.largest_tensor * sizes.gradients / sizes.weights : 0;
  const double saved = (run.task->adapters.empty() ? sizes.weights : sizes.gradients) + average;
  std::string on_host = fmt::format(
      "\nA checkpoint is written from a copy in host memory. In MiB:\n  {:<9}{:>9} {:>16}\n",
      "sharding", "rank 0", "each other rank");
  const auto row = [&](const char* name, int model_parts, int optimizer_parts, double blocks) {
    constexpr double kMiB = 1 << 20;
    const double weights = (sizes.weights + reference + average) / model_parts;
    const double gradients = sizes.gradients / model_parts;
    const double optimizer = sizes.optimizer / optimizer_parts;
    const double passing = fresh + blocks;
    // Rank 0 saves all that is not sharded. A CPU rank's memory is the host's.
    const double copied = (saved / model_parts) + (sizes.optimizer_state / optimizer_parts);
    const double copied_by_others =
        (model_parts > 1 ? saved / model_parts : 0) +
        (optimizer_parts > 1 ? sizes.optimizer_state / optimizer_parts : 0);
    const double copy = run.group().device().is_cpu() ? copied : 0;
    on_host +=
        fmt::format("  {:<9}{:9.0f} {:16.0f}\n", name, copied / kMiB, copied_by_others / kMiB);
    table += fmt::format("{:<10} {:9.0f} {:10.0f} {:10.0f} {:12.0f} {:9.0f} {:11.0f} {:9.0f}\n",
                         name, weights / kMiB, gradients / kMiB, optimizer / kMiB,
                         activations / kMiB, passing / kMiB, copy / kMiB,
                         (weights + gradients + optimizer + activations + passing + copy) / kMiB);
  };
  row("none", 1, 1, 0);
  row("optimizer", 1, ranks, 0);
  row("full", ranks, ranks, sizes.two_blocks);
  return run.group().device().is_cpu() ? table : table + on_host;
}

bool is_out_of_memory(const std::exception& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         std::string_view(error.what()).find("can't allocate memory") != std::string_view::npos;
}

std::string memory_advice(const JobDefinition& job) {
  const Settings& config = job.settings;
  std::vector<std::string> settings;
  if (config.train.micro_batch_size != 1) settings.emplace_back("a smaller train.micro_batch_size");
  if (!config.train.activation_checkpointing)
    settings.emplace_back("train.activation_checkpointing=true");
  if (config.train.sharding != "full") settings.emplace_back("train.sharding=full");
  if (config.model.dtype != "bf16") settings.emplace_back("model.dtype=bf16");
  const auto lora = job.config.all().find("model.lora.rank");
  if (lora != job.config.all().end() && lora->second == kUnset)
    settings.emplace_back("model.lora.rank=16");
  settings.emplace_back("more ranks");
  return fmt::format("These would help: {}. `trainer check` estimates what a rank needs.",
                     fmt::join(settings, ", "));
}

}  // namespace lockstep::trainer
