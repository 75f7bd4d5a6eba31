#pragma once

#include <lockstep/trainer/callbacks/logging.h>
#include <lockstep/trainer/run/healthy_checkpoint.h>
#include <lockstep/trainer/run/resume.h>
#include <lockstep/trainer/run/steps.h>

namespace lockstep::trainer {

/// The training loop: when to log, validate, save and stop.
class Training final : public Loop {
 public:
  /// Collective. Claims the output folder.
  Training(Run& run, const StopSignals& stop);

  /// Collective. Resumes or starts, and returns the exit status.
  int run();

  const Context& context() const override { return run_; }
  Task& task() override { return *run_.task; }
  DistributedDataParallel& ddp() override { return ddp_; }
  Optimizer& optimizer() override { return steps_.optimizer(); }
  int64_t step() const override { return step_; }
  int64_t total_steps() const override { return run_.total_steps(); }
  int64_t steps_per_epoch() const override { return run_.steps_per_epoch(); }
  Record validate() override;
  void save_weights(const std::string& folder) override;
  void finish_early() override { finishes_early_ = true; }
  void say(const std::string& line) override { run_.say(line); }

  /// The position in the data and the random state follow from the step.
  void checkpoint(Archive& archive);

 private:
  bool is_finished_already() const;
  void report_finished();
  void begin();
  void advance();
  void validate_if_due();
  void save_checkpoint(bool is_last = false);
  void finish();
  void end(Ending ending);

  Run& run_;
  const Settings& settings_;
  const StopSignals& stop_;
  Checkpoints checkpoints_;
  ResumeCheck resume_check_;
  DistributedDataParallel ddp_;
  Steps steps_;
  std::vector<std::shared_ptr<Callback>> callbacks_;
  HealthyCheckpoint healthy_;

  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  /// Checkpoints are saved before their step's validation, so a resume has to know of that.
  bool validation_due_ = false;
  bool has_validated_ = false;
  bool save_due_ = false;
  bool finishes_early_ = false;
};

}  // namespace lockstep::trainer
