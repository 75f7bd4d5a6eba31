#pragma once

#include <lockstep/lockstep.h>
#include <lockstep/trainer/run/job_definition.h>

namespace lockstep::trainer {

/// The `Context` that every command runs in. It holds the process group and the task, and has
/// checked that the config and the data are the same on all ranks.
class RunContext final : public Context {
  // The group is declared first, so that it outlives the task.
  ProcessGroup group_;

 public:
  /// Collective.
  RunContext(ProcessGroup group, JobDefinition& job, Command command);

  const JobConfig& config() const override { return job.config; }
  const ProcessGroup& group() const override { return group_; }
  Command command() const override { return command_; }
  bool resumes() const override { return command_ == Command::train && newest_checkpoint_ > 0; }
  const std::filesystem::path& train_path() const override { return settings.data.train; }
  const std::filesystem::path& val_path() const override { return settings.data.val; }
  uint64_t seed() const override { return settings.seed; }
  at::ScalarType dtype() const override;
  ModelFactory& model_factory() const override { return job.model_factory(); }
  std::optional<io::TensorFile> open_weights() override;
  std::filesystem::path starting_weights() override;
  std::optional<std::filesystem::path> trained_weights(const std::string& file) override;
  std::vector<bool> hold_out(int64_t samples, double fraction,
                             const std::function<Lot(int64_t, uint64_t)>& lot_of) override;
  void depends_on(const std::string& key, std::vector<std::filesystem::path> files) override;
  const std::set<std::string>& changed_keys() const override { return changed_keys_; }
  void note(const std::string& line) override;

  /// What `depends_on` has been told, by key.
  const auto& further_files() const { return further_files_; }
  void count_as_changed(const std::string& key) { changed_keys_.insert(key); }

  /// Collective. Gives the model its weights, on this rank's device.
  DistributedDataParallel place_model();
  /// Puts the model in training or eval mode. Frozen BatchNorm stays in the latter.
  void set_training(bool training) const;
  /// The dtype that `train.precision` names.
  at::ScalarType precision() const;

  /// Collective. Runs `work` on rank 0, for as long as it takes. Its error is every rank's.
  void on_rank_zero(const std::function<void()>& work) const;
  /// Rank 0 prints a line.
  void say(const std::string& line) const;

  int64_t steps_per_epoch() const;
  int64_t total_steps() const;
  /// The step of the output's newest checkpoint when the job began, or 0.
  int64_t newest_checkpoint() const { return newest_checkpoint_; }
  /// The file or folder that the weights came from. It is empty if none was read.
  const std::filesystem::path& weights_path() const { return weights_path_; }
  /// The size and the fingerprint of "data.train" and "data.val", where those are open.
  const KeyTexts& data_facts() const { return data_facts_; }

  JobDefinition& job;
  const Settings& settings;
  std::shared_ptr<Task> task;
  nn::Weights weights;

 private:
  void set_up_task();
  void check_same_everywhere() const;
  void note_shared_samples();
  /// The weights whose recorded split this command uses.
  StoredWeights weights_of_split() const;

  Command command_;
  int64_t newest_checkpoint_ = 0;
  std::filesystem::path weights_path_;
  bool took_trained_ = false;
  KeyTexts data_facts_;
  std::map<std::string, std::vector<std::filesystem::path>> further_files_;
  std::set<std::string> changed_keys_;
  /// See `Split::redrawn_for`.
  std::optional<StoredRun> split_redrawn_for_;
  std::vector<std::string> notes_;
  /// The notes of the setup are printed together, once it has ended.
  bool is_set_up_ = false;
  std::optional<DistributedDataParallel> reference_;
};

}  // namespace lockstep::trainer
