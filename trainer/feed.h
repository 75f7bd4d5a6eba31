#pragma once

#include <lockstep/data/prefetch.h>
#include <lockstep/trainer/run.h>

namespace lockstep::trainer {

/// This rank's micro-batches for a run of steps. A step's global batch depends on the seed alone.
/// Every rank gets the same number of micro-batches, with zero rows where it has no samples.
class Feed {
 public:
  /// From the step after `steps_done`, to the end of the run.
  static Feed for_training(const Run& run, int64_t steps_done);
  /// All samples, once and in order.
  static Feed for_validation(const Run& run);

  int64_t last_step() const { return last_step_; }
  /// Steps count from 1.
  int64_t micro_batches(int64_t step) const;

  data::Batch next();

  /// Collective, after each step. Throws if too many samples of this epoch could not be read.
  void check_unreadable(int64_t step);

 private:
  Feed(const Run& run, const data::Dataset& dataset, SamplerOptions options, int64_t steps_done,
       int64_t last_step);

  std::optional<data::Request> request();

  const Run& run_;
  int64_t samples_;
  Sampler sampler_;
  int64_t last_step_;
  int64_t next_step_;
  int64_t next_micro_batch_ = 0;
  int64_t unreadable_ = 0;
  data::Prefetcher prefetcher_;
};

/// The loader threads of a rank.
int loader_workers(const Run& run);

}  // namespace lockstep::trainer
