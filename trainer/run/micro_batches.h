#pragma once

#include <lockstep/data/loader.h>
#include <lockstep/nn/row_seeds.h>
#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// The seeds for dropout and drop path. Each follows from the run's seed, the step and the sample
/// alone.
at::Tensor seeds_of_samples(const RunContext& run, const data::Batch& batch, int64_t step);

/// Loads the micro-batches of training or of a validation, and enforces `data.skip_unreadable`.
class MicroBatches {
 public:
  /// From the step after `steps_done`, to the end of the run.
  static MicroBatches for_training(const RunContext& run, int64_t steps_done);
  /// All samples, once and in order.
  static MicroBatches for_validation(const RunContext& run);

  bool done() const { return loader_.steps_done() >= last_step_; }
  data::Batch next();

  /// Collective, after each step. Throws if too many samples of this epoch could not be read.
  void check_unreadable();

 private:
  MicroBatches(const RunContext& run, const data::Dataset& dataset,
               const data::LoaderOptions& options, int64_t steps_done,
               std::optional<int64_t> last_step);

  const RunContext& run_;
  data::Loader loader_;
  int64_t last_step_;
  int64_t unreadable_ = 0;
};

/// What the task makes of a batch from the loader, which by default is that batch.
std::vector<data::Batch> micro_batches_of(const Task& task, const data::Batch& loaded,
                                          const std::function<Step()>& make_step);

/// The config's batches, in order, and without the samples that cannot be read.
data::LoaderOptions loader_options(const RunContext& run);

}  // namespace lockstep::trainer
