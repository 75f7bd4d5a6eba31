#pragma once

#include <lockstep/core/archive.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/export.h>

namespace lockstep::detail {

/// Undoes what failed work has done to a run's state, so that the state can still be saved. It
/// copies no weights, so it cannot undo an optimizer's step. Only `meet` is collective.
class LOCKSTEP_API Rollback {
 public:
  using State = std::function<void(Archive&)>;

  struct Work {
    /// Whether it is more than a forward and a backward, and so may edit buffers, keep state for
    /// the parameters, or go on drawing from the default generators.
    bool is_arbitrary = false;
    /// A state that is larger than this is not copied, and the work cannot be undone.
    int64_t most_bytes = INT64_MAX;
  };

  explicit Rollback(const DistributedDataParallel& ddp);

  /// Work begins that may change the model's buffers, and what `state` shows to an archive. It does
  /// not wait for the device. Returns false if the state is too large.
  bool begin(State state, Work work);
  /// What follows cannot be undone.
  void pass_point_of_no_return();
  /// The work is done on all ranks.
  void end();

  /// Collective, after an error on any rank. Those that had none get it from their next collective,
  /// and call this too. It returns what they got, or null where `error` came first. Afterwards the
  /// group serves only for saving a checkpoint.
  std::exception_ptr meet(const std::exception& error) const;
  /// Undoes the work that has not ended. Returns whether the state is sound, and exactly as it was.
  bool undo();

 private:
  struct LOCKSTEP_HIDDEN Mark;

  int64_t writes_to_weights() const;

  std::shared_ptr<Replica> replica_;
  /// The copy to go back to. It is null between two pieces of work.
  std::shared_ptr<Mark> mark_;
  bool can_undo_ = true;
  bool buffers_may_be_edited_ = true;
};

}  // namespace lockstep::detail
