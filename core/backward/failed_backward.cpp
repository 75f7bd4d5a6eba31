// What happens when backward throws and the user catches the error.
//
// The accumulation stays open with all that it has got, as `.grad` would in one process. The user
// may repeat the backward, call `zero_grad`, or take a step. Nothing here waits for another rank
// until then, since the error may have been this rank's alone. If the backward was a synchronised
// one, the user expects reduced gradients. So they are hidden: lockstep's optimizers reduce them
// first, and any other use throws.
#include <lockstep/core/backward/coordinator.h>

namespace lockstep::detail {

// The error may have come before backward reached a model that is in its graph.
void BackwardCoordinator::on_failure(const std::vector<Reducer*>& in_graph) {
  const PlainOperators plain;
  const std::optional<Pass> pass = std::exchange(pass_, {});
  if (group_.communicator().over()) return;
  for (Reducer* reducer : reducers_) {
    if (reducer->in_backward() && pass && pass->caller != nullptr) callers_[reducer] = pass->caller;
    if (reducer->in_backward() || std::ranges::count(in_graph, reducer) > 0) reducer->abandon();
  }
}

// Python's own `backward()` goes past lockstep's engine, so its failure shows only here.
void BackwardCoordinator::notice_failure() {
  if (pass_ && pass_->caller == nullptr && pass_->callback.expired()) on_failure({});
}

void BackwardCoordinator::finish_interrupted(Reducer& reducer) {
  notice_failure();
  if (reducer.in_backward()) return;
  reducer.notice_edits();
  if (reducer.interrupted())
    backward(callers_.contains(&reducer) ? *callers_[&reducer] : reducer, {}, 1, {}, false, {});
}

void Reducer::abandon() {
  // A NaN may be the cause of the error, and no verdict is going to undo it in the buffers.
  if (syncs()) {
    replica_->buffers.refresh();
    replica_->buffers.undo_non_finite(at::ones_like(non_finite_->found_inf()));
  }
  if (!divisor_) return;
  added_by_backward_ = {};
  interrupted_ |= syncs() || sent_ > 0;
  sent_ = 0;
  replica_->layout->end_backward(/*has_thrown=*/true);
  for (Bucket* bucket : buckets_) {
    if (!std::exchange(bucket->has_left, false)) continue;
    bucket->wait();
    bucket->take_back();
    for (const Parameter* parameter : bucket->parameters())
      parameter->gradient->interrupt(/*from_bucket=*/true);
  }
  pause();
  if (!interrupted_) return;
  for (Gradient& gradient : gradients()) gradient.interrupt(/*from_bucket=*/false);
}

}  // namespace lockstep::detail
