#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/data/dataset.h>
#include <lockstep/export.h>

namespace lockstep::data {

struct LoaderOptions {
  /// Over all ranks and micro-batches.
  int64_t batch_size = 1;
  /// The most samples that a rank gets at once.
  std::optional<int64_t> micro_batch_size = {};
  bool shuffle = true;
  uint64_t seed = 0;
  /// Leaves out an epoch's last batch if it is short.
  bool drop_last = false;
  /// Threads. By default there is one for each of this rank's cores if the dataset needs decoding.
  /// Otherwise there is one for a GPU, and none on the CPU.
  std::optional<int> workers = {};
  /// Leaves a sample that cannot be read out of its batch. Otherwise `next` throws.
  bool skip_unreadable = false;
};

/// This rank's share of each step's batch, loaded ahead and handed out on its device. The batch of
/// a step depends on the seed alone, so a run resumes on any number of ranks. Nothing here is
/// collective.
///
///     data::Loader loader(group, dataset, {.batch_size = 64});
///     while (loader.steps_done() < 10 * loader.steps_per_epoch()) {
///       const data::Batch batch = loader.next();
///       …
///     }
class LOCKSTEP_API Loader {
 public:
  /// The dataset must outlive it.
  Loader(ProcessGroup group, const Dataset& dataset, const LoaderOptions& options);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  int64_t steps_per_epoch() const;
  /// The number of steps whose last micro-batch has been handed out.
  int64_t steps_done() const;

  /// The next micro-batch. One epoch follows another without end. Every rank gets the same number
  /// of them, with zero rows where it has no samples.
  Batch next();

  /// Goes on with the step after `steps_done`. With `last_step`, it loads nothing beyond that.
  void seek(int64_t steps_done, std::optional<int64_t> last_step = {});
  void checkpoint(Archive& archive);

 private:
  class LOCKSTEP_HIDDEN State;

  std::unique_ptr<State> state_;
};

}  // namespace lockstep::data
