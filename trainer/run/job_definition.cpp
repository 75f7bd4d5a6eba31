#include "job_definition.h"

#include <ranges>

#include <lockstep/io/file.h>
#include <lockstep/trainer/callbacks/best_weights.h>
#include <lockstep/trainer/callbacks/ema.h>
#include <lockstep/trainer/run/split.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep::trainer {
namespace {

bool takes_trained_weights(Command command) {
  return command != Command::train && command != Command::check;
}

}  // namespace

// The user's parts come after the built-in ones, and so replace those of the same name. The best
// weights are chosen last, by a score that any callback may have added.
lockstep::detail::Registry with_built_in_parts(const lockstep::detail::Registry& own) {
  Trainer built_in;
  register_built_in_tasks(built_in);
  lockstep::detail::Registry all = built_in.registry();
  const auto average = std::make_shared<AveragedWeights>();
  all.callbacks.push_back(
      {"", [callback = std::shared_ptr<Callback>(average)] { return callback; }});
  all.tasks.insert(all.tasks.end(), own.tasks.begin(), own.tasks.end());
  all.models.insert(all.models.end(), own.models.begin(), own.models.end());
  all.callbacks.insert(all.callbacks.end(), own.callbacks.begin(), own.callbacks.end());
  all.callbacks.push_back({"", [average] { return std::make_shared<BestWeights>(average); }});
  return all;
}

JobDefinition::JobDefinition(const lockstep::detail::Registry& registry) {
  for (const auto& task : registry.tasks) tasks_[task.name] = task.make();
  for (const auto& model : registry.models)
    models_[{model.task, model.name}].push_back(model.make());
  for (const auto& callback : registry.callbacks) callbacks.push_back(callback.make());

  const auto task_names = std::views::keys(tasks_);
  config.keys()
      .add("task", &task_)
      .one_of({task_names.begin(), task_names.end()})
      .fixed()
      .saved_with_weights();
  for (const auto& [name, task] : tasks_) {
    Keys keys = config.keys({{"task", {name}}});
    std::vector<std::string> choices;
    for (const auto& [task_name, model_name] : std::views::keys(models_)) {
      if (task_name == name) choices.push_back(model_name);
    }
    if (!choices.empty())
      keys.add("model.name", &model_).one_of(choices).fixed().saved_with_weights();
    task->declare(keys);
  }
  for (const auto& [names, factories] : models_) {
    Keys keys = config.keys({{"task", {names.first}}, {"model.name", {names.second}}});
    for (const auto& factory : factories) factory->declare(keys);
  }
  settings.declare(config.keys());
  Keys keys = config.keys();
  for (const auto& callback : callbacks) callback->declare(keys);
}

void JobDefinition::load(Command command, const std::filesystem::path& file,
                         const std::vector<std::string>& overrides, bool is_default_job) {
  config.read(file, overrides, is_default_job);
  config.resolve("output");
  if (command == Command::train) stored_run = StoredRun::read(settings.output);
  if (stored_run) config.add_resumed(settings.output, stored_run->settings);
  config.resolve("model.weights");
  auto& weights = settings.model.weights;
  if (weights) weights = config.locate("model.weights", *weights);
  if (!stored_run) read_stored_weights(command);
  config.resolve("task");
  config.add_defaults(tasks_.at(task_)->defaults);
  // A resume with another model differs in that model's keys too. The name is resolved first, so
  // that the error is about the name.
  if (stored_run) config.resolve("model.name");
  config.resolve_all();
  settings.check(config);
}

void JobDefinition::read_stored_weights(Command command) {
  auto path = trained_weights(command, "model.safetensors");
  if (!path) path = trained_weights(command, "adapter_model.safetensors");
  if (!path) path = settings.model.weights;
  if (!path) return;
  stored_weights = StoredWeights::read(*path);
  if (!takes_trained_weights(command)) return;
  config.add_saved(stored_weights.path, stored_weights.metadata);
  // A merged model inherits the split of its adapter, because it has seen the same samples.
  if (stored_weights.metadata.contains(kHeldOut))
    config.save_too(kHeldOut, stored_weights.metadata[kHeldOut]);
}

ModelFactory& JobDefinition::model_factory() const {
  const auto found = models_.find({task_, model_});
  if (found == models_.end())
    throw std::logic_error("no model is registered for the task " + task_ + ".");
  return *found->second.back();
}

std::optional<std::filesystem::path> JobDefinition::trained_weights(Command command,
                                                                    const std::string& file) const {
  std::filesystem::path path = settings.output / file;
  const bool names_others = settings.model.weights && config.is_on_command_line("model.weights");
  if (takes_trained_weights(command) && !names_others && io::is_there(path)) return path;
  return {};
}

}  // namespace lockstep::trainer
