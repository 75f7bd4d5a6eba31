#pragma once

#include <lockstep/core/rollback.h>
#include <lockstep/trainer/callbacks/ema.h>
#include <lockstep/trainer/callbacks/logging.h>
#include <lockstep/trainer/run/checkpoint_clock.h>
#include <lockstep/trainer/run/due.h>
#include <lockstep/trainer/run/healthy_checkpoint.h>
#include <lockstep/trainer/run/resume.h>
#include <lockstep/trainer/run/signals.h>
#include <lockstep/trainer/run/step_runner.h>

namespace lockstep::trainer {

/// The `Loop` that callbacks see. It decides when to log, validate, save and stop.
///
/// A step's gradients, its callbacks and its validation are each a piece of work that can be
/// undone. Whatever ends the run, the piece that is under way is undone and the last finished step
/// is saved. Each piece ends in a collective, so that all ranks are in the same one.
class TrainingLoop final : public Loop {
 public:
  /// Collective. Claims the output folder.
  explicit TrainingLoop(RunContext& run);

  /// Collective. Resumes or starts, and returns the exit status.
  int run(Signals& signals);

  const Context& context() const override { return run_; }
  Task& task() override { return *run_.task; }
  DistributedDataParallel& ddp() override { return ddp_; }
  Optimizer& optimizer() override { return step_runner_.optimizer(); }
  int64_t step() const override { return step_; }
  int64_t total_steps() const override { return run_.total_steps(); }
  int64_t steps_per_epoch() const override { return run_.steps_per_epoch(); }
  Record validate() override;
  void save_weights(const std::string& folder) override;
  void finish_early() override { due_.finish = true; }
  void say(const std::string& line) override { run_.say(line); }

  /// The position in the data and the random state follow from the step.
  void checkpoint(Archive& archive);

 private:
  enum class Piece : uint8_t { gradients, callbacks, validation };

  bool is_last_step() const { return step_ >= total_steps() || due_.finish; }
  bool may_be_prolonged() const;
  bool is_finished_already() const;
  void report_finished();
  void begin();
  void begin_piece(Piece piece);
  void take_step();
  void catch_up();
  void call_back_if_due();
  void validate_if_due();
  bool observe_loss();
  void save_checkpoint(bool is_last, bool waits);
  void save_last_checkpoint();
  void finish();
  int end_early(const std::exception& error);
  void save_last_finished_step(bool stopped);
  void end(Ending ending);

  RunContext& run_;
  const Settings& settings_;
  const StopSignals* stop_ = nullptr;
  Checkpoints checkpoints_;
  ResumeCheck resume_check_;
  DistributedDataParallel ddp_;
  StepRunner step_runner_;
  lockstep::detail::Rollback rollback_;
  std::vector<std::shared_ptr<Callback>> callbacks_;
  std::shared_ptr<AveragedWeights> average_;
  bool has_own_callbacks_ = false;
  std::set<Piece> too_large_to_undo_;
  HealthyCheckpoint healthy_;
  CheckpointClock clock_;

  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  Due due_;
  bool has_validated_ = false;
  bool save_due_ = false;
};

}  // namespace lockstep::trainer
