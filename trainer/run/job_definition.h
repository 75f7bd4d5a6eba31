#pragma once

#include <lockstep/trainer/callback.h>
#include <lockstep/trainer/config/job_config.h>
#include <lockstep/trainer/config/settings.h>
#include <lockstep/trainer/model.h>
#include <lockstep/trainer/reports/terminal.h>
#include <lockstep/trainer/run/stored_run.h>

namespace lockstep::trainer {

/// The built-in tasks, models and callbacks, together with a user's own.
lockstep::detail::Registry with_built_in_parts(const lockstep::detail::Registry& own);

/// What a command is asked to do, before any ranks meet. It holds an instance of each registered
/// task, model and callback, and the config with the keys that they declare.
class JobDefinition {
 public:
  explicit JobDefinition(const lockstep::detail::Registry& registry);
  JobDefinition(const JobDefinition&) = delete;
  JobDefinition& operator=(const JobDefinition&) = delete;

  /// Reads and checks the config.
  void load(Command command, const std::filesystem::path& file,
            const std::vector<std::string>& overrides, bool is_default_job = false);

  /// Hands over the task that the config names.
  std::shared_ptr<Task> take_task() { return std::move(tasks_.at(task_)); }
  ModelFactory& model_factory() const;
  /// The path of that file in the output, if the command uses trained weights and the command line
  /// names no others.
  std::optional<std::filesystem::path> trained_weights(Command command,
                                                       const std::string& file) const;

  Terminal terminal;
  Settings settings;
  JobConfig config;
  std::vector<std::shared_ptr<Callback>> callbacks;
  /// The run that `train` resumes.
  std::optional<StoredRun> stored_run;
  /// The weights that the command starts from, which are the output's if it takes trained ones.
  StoredWeights stored_weights;

 private:
  void read_stored_weights(Command command);

  std::string task_ = "classify";
  std::string model_;
  std::map<std::string, std::shared_ptr<Task>> tasks_;
  /// By task and name. A replaced one stays, since a config may still have its keys.
  std::map<std::pair<std::string, std::string>, std::vector<std::shared_ptr<ModelFactory>>> models_;
};

}  // namespace lockstep::trainer
