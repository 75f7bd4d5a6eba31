#pragma once

#include <lockstep/trainer/run/means.h>
#include <lockstep/trainer/run/micro_batches.h>
#include <lockstep/trainer/run/step_clock.h>

namespace lockstep::trainer {

/// Takes the optimizer's steps, and measures them. Everything here is collective.
class StepRunner {
 public:
  StepRunner(const RunContext& run, DistributedDataParallel& ddp);

  /// Opens the loader after `steps_done`. Call it before the first step of this process.
  void start(int64_t steps_done);
  /// The first half of that step, which leaves the weights and the optimizer as they are.
  void compute_gradients(int64_t step);
  /// Its second half. `after` is timed as a part of the optimizer's work.
  void update(const std::function<void()>& after);
  /// After that step: writes the trace, if it ends there.
  void save_trace(int64_t step);

  /// The mean loss of the last step that this process has finished, if any. This and `record` wait
  /// for a GPU, once between them.
  std::optional<double> loss();
  /// The last step's line for the log.
  Record record(int64_t step);
  /// Leaves the time since the last step out of the next line.
  void restart_clock() { clock_.restart(); }

  Optimizer& optimizer() { return *optimizer_; }
  void checkpoint(Archive& archive);

 private:
  void forward_and_backward(const data::Batch& batch, Step step);
  void fetch_results();

  const RunContext& run_;
  DistributedDataParallel& ddp_;
  std::unique_ptr<Optimizer> optimizer_;
  Schedule schedule_;
  std::optional<LossScaler> scaler_;
  std::unique_ptr<MicroBatches> batches_;
  StepClock clock_;
  int64_t first_traced_ = 0;

  /// The loss and the means of the step that is under way.
  Means open_means_;
  // These are the results of the last finished step.
  double rate_ = 0;
  std::optional<Means> means_;
  at::Tensor gradient_norm_;
  bool fetched_ = false;
  /// The mean loss of all steps since the last record.
  MeanLoss recent_loss_;
};

}  // namespace lockstep::trainer
