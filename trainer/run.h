#pragma once

#include <lockstep/trainer/reports/metrics_log.h>
#include <lockstep/trainer/tasks/task.h>

namespace lockstep::trainer {

/// What the commands share: the ranks, the config and the task, known to be the same everywhere.
struct Run {
  /// Collective.
  Run(ProcessGroup group, const Config& config, Command command,
      const detail::ClassifierFactories& registered);

  /// Collective. Gives the model its weights, on this rank's device.
  DistributedDataParallel place_model() const;

  /// Collective. Runs `work` on rank 0, for as long as it takes. Its error is every rank's.
  void on_rank_zero(const std::function<void()>& work) const;
  /// Rank 0 prints a line.
  void say(const std::string& line) const;

  Sharding sharding() const;
  int64_t steps_per_epoch() const;
  int64_t total_steps() const;

  ProcessGroup group;
  const Config& config;
  std::unique_ptr<Task> task;
};

void create_output_folder(const Config& config);

/// Whether a name fits a pattern, in which * stands for anything. A name also fits the patterns of
/// the modules that it lies in.
bool matches(const std::string& pattern, const std::string& name);

/// Throws unless the pattern fits one of the model's parameters.
void check_pattern(const Run& run, const std::string& key, const std::string& pattern);

/// The means that are the same on all ranks, as a record's values.
void add_scores(const ProcessGroup& group, const Scores& scores, Record& record);

/// These return the exit status.
int train(Run& run, const StopSignals& stop);
int evaluate(Run& run, Command command);
int check(Run& run);
int doctor(const ProcessGroup& group);

struct Validation {
  Record record;
  std::optional<Outcomes> outcomes;
};

/// Collective. One pass over the validation data, in which each sample counts once.
Validation validate(const Run& run, int64_t step);

std::unique_ptr<Optimizer> make_optimizer(const Run& run, DistributedDataParallel& ddp);
Schedule make_schedule(const Run& run, Optimizer& optimizer);

/// The peak memory of a rank with each sharding, as a table.
std::string estimate_memory(const Run& run);
bool is_out_of_memory(const std::exception& error);
/// The settings that would take less memory than the config's.
std::string memory_advice(const Config& config);

}  // namespace lockstep::trainer
