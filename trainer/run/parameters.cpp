#include "parameters.h"

#include <fnmatch.h>

#include <fmt/format.h>

namespace lockstep::trainer {
namespace {

void check_pattern(const RunContext& run, const std::string& key, const std::string& pattern,
                   const std::string& advice = {}) {
  const std::vector<std::string> names = run.task->model->named_parameters().keys();
  if (std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); }))
    return;
  run.config().refuse(
      key, fmt::format("\"{}\" fits no parameter. Their names go from \"{}\" to \"{}\".{}", pattern,
                       names.front(), names.back(), advice));
}

// Module::to would convert integer buffers too, such as counters and indices.
void convert_floats(const torch::nn::Module& model, at::ScalarType dtype) {
  const auto differs = [&](const at::Tensor& tensor) {
    return tensor.is_floating_point() && tensor.scalar_type() != dtype;
  };
  if (std::ranges::none_of(model.parameters(), differs)) return;
  for (const auto& [name, tensor] : nn::detail::state_dict(model)) {
    if (differs(tensor)) tensor.set_data(tensor.detach().to(dtype));
  }
}

void freeze(const RunContext& run) {
  const torch::nn::Module& model = *run.task->model;
  const Settings::Model& settings = run.settings.model;
  for (const auto& item : model.named_parameters()) {
    if (!run.trains() || matches_any(settings.freeze, item.key()))
      item.value().set_requires_grad(false);
  }
  if (settings.freeze_batch_norm) {
    const std::vector<torch::nn::Module*> layers = nn::detail::batch_norms_of(model);
    if (layers.empty())
      run.config().refuse("model.freeze_batch_norm",
                          "this model has no BatchNorm. Leave the key out.");
    for (const torch::nn::Module* layer : layers) {
      for (const at::Tensor& parameter : layer->parameters(/*recurse=*/false))
        parameter.set_requires_grad(false);
    }
  }
  if (run.trains() && std::ranges::none_of(model.parameters(), &at::Tensor::requires_grad))
    run.config().refuse("model.freeze", "it leaves nothing to train.");
}

// Refuses micro-batches that would split BatchNorm's statistics. A resumed run is exempt, and so is
// one that sets `model.sync_batch_norm`, because the user has then decided.
void refuse_statistics_of_micro_batches(const RunContext& run) {
  const Settings& settings = run.settings;
  if (!run.trains() || run.resumes() || !settings.train.micro_batch_size ||
      settings.model.freeze_batch_norm || run.config().is_set("model.sync_batch_norm") ||
      nn::detail::batch_norms_of(*run.task->model).empty())
    return;
  const int64_t ranks = run.group().size();
  const int64_t share =
      (std::min(settings.train.batch_size, run.task->train->size()) + ranks - 1) / ranks;
  if (*settings.train.micro_batch_size >= share) return;
  run.config().refuse(
      "train.micro_batch_size",
      fmt::format(
          "BatchNorm would take its statistics from each micro-batch, and not from the whole "
          "batch. Raise this to {}, use more ranks or train.activation_checkpointing, or set "
          "model.freeze_batch_norm. To accept it, set model.sync_batch_norm to true or false.",
          share));
}

}  // namespace

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + (pattern.ends_with('.') ? "*" : ".*")).c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return matches(pattern, name); });
}

void prepare_parameters(const RunContext& run) {
  if (run.task->model->parameters().empty())
    throw std::invalid_argument("the model has no parameters. Pass its layers to register_module.");
  if (run.dtype() != at::kFloat) convert_floats(*run.task->model, run.dtype());
  for (const std::string& pattern : run.settings.model.freeze)
    check_pattern(run, "model.freeze", pattern);
  for (const std::string& pattern : run.settings.optimizer.no_decay)
    check_pattern(run, "optimizer.no_decay", pattern);
  for (const auto& [pattern, factor] : run.settings.optimizer.lr_scales) {
    check_pattern(run, "optimizer.lr_scales", pattern,
                  " On the command line, optimizer.lr_scales:={…} replaces the file's patterns.");
  }
  freeze(run);
  refuse_statistics_of_micro_batches(run);
}

}  // namespace lockstep::trainer
