#include "optimizers.h"

#include <lockstep/trainer/run/parameters.h>

namespace lockstep::trainer {
namespace {

template <class Options>
std::vector<torch::optim::OptimizerParamGroup> groups_of(const RunContext& run,
                                                         const Options& defaults) {
  const Settings::Optimizer& config = run.settings.optimizer;
  // The first group has the rate that the log shows, so it is there even if it is empty.
  std::map<std::tuple<bool, double, bool>, std::vector<at::Tensor>> groups{{{false, 1, false}, {}}};
  std::set<const void*> seen;
  for (const auto& item : run.task->model->named_parameters()) {
    const at::Tensor& parameter = item.value();
    if (!parameter.requires_grad() || !seen.insert(parameter.unsafeGetTensorImpl()).second)
      continue;
    const auto found = std::ranges::find_if(
        config.lr_scales, [&](auto& entry) { return matches(entry.first, item.key()); });
    const double scale = found == config.lr_scales.end() ? 1 : found->second;
    const bool spared =
        (!config.decay_vectors && parameter.dim() <= 1) || matches_any(config.no_decay, item.key());
    groups[{scale != 1, scale, spared}].push_back(parameter);
  }
  std::vector<torch::optim::OptimizerParamGroup> result;
  for (auto& [kind, parameters] : groups) {
    const auto [scaled, scale, spared] = kind;
    auto options = std::make_unique<Options>(defaults);
    options->lr(config.lr * scale).weight_decay(spared ? 0 : config.weight_decay);
    result.emplace_back(std::move(parameters), std::move(options));
  }
  return result;
}

}  // namespace

std::unique_ptr<Optimizer> make_optimizer(const RunContext& run, DistributedDataParallel& ddp) {
  const Settings::Optimizer& config = run.settings.optimizer;
  const StepOptions step{.clip_norm = run.settings.train.clip_norm};
  if (config.name == "sgd") {
    const auto options =
        torch::optim::SGDOptions(config.lr).momentum(config.momentum).nesterov(config.nesterov);
    return std::make_unique<SGD>(ddp, groups_of(run, options), options, step);
  }
  const auto options = torch::optim::AdamWOptions(config.lr)
                           .betas({config.betas[0], config.betas[1]})
                           .eps(config.eps);
  return std::make_unique<AdamW>(ddp, groups_of(run, options), options, step);
}

Schedule make_schedule(const RunContext& run, Optimizer& optimizer) {
  const Settings::Schedule& config = run.settings.schedule;
  const double peak = run.settings.optimizer.lr;
  ScheduleOptions options{.warmup_steps = config.warmup_steps +
                                          std::llround(config.warmup_epochs *
                                                       static_cast<double>(run.steps_per_epoch())),
                          .start_factor = peak > 0 ? config.start_lr / peak : 0,
                          .final_factor = peak > 0 ? config.final_lr / peak : 0};
  if (config.name == "cosine") options.cosine_steps = run.total_steps();
  if (config.cosine_epochs) {
    options.cosine_steps = options.warmup_steps + (*config.cosine_epochs * run.steps_per_epoch());
    options.cosine_repeats = true;
  }
  if (config.name == "linear" || config.name == "polynomial")
    options.polynomial_steps = run.total_steps();
  if (config.name == "polynomial") options.power = config.power;
  return {optimizer, options};
}

}  // namespace lockstep::trainer
