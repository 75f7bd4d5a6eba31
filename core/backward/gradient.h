#pragma once

#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {

/// Where a parameter's gradient stands. docs/architecture.md draws the transitions.
enum class GradientState : uint8_t {
  none,     ///< There is no gradient, and the optimizer leaves the parameter alone.
  zero,     ///< `zero_grad(false)` has zeroed it. The optimizer still takes a step.
  local,    ///< This rank has added to it since the last reduction.
  sent,     ///< Its bucket is being summed over the ranks.
  reduced,  ///< It is the same on all ranks, and no step has used it.
  applied,  ///< A step has used it, or has been skipped because of it.
};

/// The one owner of a parameter's gradient. It moves the values between `.grad` and the bucket, and
/// notices what the user has done to `.grad` in between.
///
/// While the values are somewhere else, `.grad` holds a placeholder that throws. So nobody takes
/// the gradient for missing, and a `zero_grad` by any route shows.
class Gradient {
 public:
  /// `shows_reduced` is the layout's `shows_reduced_gradients()`.
  Gradient(ParameterState& parameter, bool shows_reduced)
      : parameter_(parameter), shows_reduced_(shows_reduced) {}

  GradientState state() const { return state_; }
  bool is_local() const { return state_ == GradientState::local || state_ == GradientState::sent; }
  /// Whether this rank gives the parameter a gradient in the reduction that is ending.
  bool is_used() const;
  /// Whether some of it came too late for its bucket's collective.
  bool is_late() const;

  /// Catches up with what the user has done to `.grad`. Returns whether that dropped this rank's
  /// contribution to an accumulation. Throws if the user has written a sharded gradient. After an
  /// `interrupted` synchronised backward that goes for a local one too, which the user would take
  /// for reduced.
  bool notice_edits(bool interrupted);
  /// The same by its values, since outside a bucket a write through `.data()` leaves no mark.
  void look_for_zeros();
  /// Finds out whether what is left in `.grad` is finite, if `suspect` or if it was not before.
  void check_leftover(bool suspect);
  bool has_non_finite_leftover() const { return non_finite_leftover_; }
  /// Whether `.grad` has been replaced or edited since lockstep left it to the user.
  bool was_edited() const;

  /// Makes its small, lasting objects once it has a bucket. Made during backward, they would lie
  /// between the activations and fragment the heap.
  void prepare();

  /// A backward starts. With `set_aside`, a reduced gradient leaves `.grad` until the reduction
  /// ends, so that it is not sent and divided again.
  void begin(bool set_aside);
  /// The gradient's place in the bucket, for an operator to compute into. It is undefined if that
  /// place is taken.
  at::Tensor lend();
  void before_accumulate();
  void after_accumulate(bool bucket_has_left);
  /// On a GPU a new gradient waits outside its bucket, so that one launch can copy them all. If
  /// this one does, `.grad` becomes its place, and the two lists get what has to be copied.
  void move_into_bucket(std::vector<at::Tensor>& places, std::vector<at::Tensor>& values);
  /// The backward has ended without a reduction.
  void pause();

  /// Completes its place in the bucket, which is about to leave.
  void send();
  /// Takes what arrived after the bucket had left, as a flat tensor. It is zeros if nothing did.
  at::Tensor take_late();
  /// The reduction is over, and `used` says whether any rank had a gradient.
  void publish(bool used);
  /// The bucket has come back from a backward that threw, and holds local values again.
  void take_back();
  /// Until the next `notice_edits`, shows a local gradient as if it had been reduced with that
  /// factor.
  void show_scaled(double factor);
  /// Makes the values that `show_scaled` put in `.grad` the final reduced gradient.
  void keep_shown();

  /// This rank's flattened shard of the reduced gradient, or an undefined tensor if there is none.
  at::Tensor own_reduced() const;
  /// The optimizer has taken, or skipped, its step.
  void step();
  /// Does what `zero_grad` would to a gradient that `.grad` does not show.
  void zero_hidden(bool set_to_none);
  /// Leaves no placeholder behind in a model that is being detached.
  void detach();

 private:
  enum class Event : uint8_t { accumulate, send, take_back, reduce, step, clear, zero, assign };

  void apply(Event event);
  at::Tensor& grad() const { return parameter_.tensor.mutable_grad(); }
  BucketWindow& window();
  bool is_in_bucket(const at::Tensor& gradient) const;
  at::Tensor overwritable_place();
  at::Tensor collect_from_bucket();
  void watch_for_edits();
  void cover();
  void uncover();
  void put_back();
  bool notice_uncovered();
  bool notice_local_edits(bool interrupted, bool suspect);
  [[noreturn]] void refuse_write() const;

  ParameterState& parameter_;
  bool shows_reduced_;
  GradientState state_ = GradientState::none;
  std::optional<BucketWindow> window_;

  at::Tensor placeholder_;
  bool covered_ = false;
  /// The tensor that was `.grad` when the bucket left.
  at::Tensor before_send_;
  /// The reduced gradient that `begin` has set aside.
  at::Tensor earlier_;
  /// What arrived after the bucket had left.
  at::Tensor late_;

  /// Whether `.grad` was undefined before autograd added to it, so that no user holds it.
  bool is_fresh_ = false;
  bool awaits_move_ = false;
  /// Whether a sharded gradient goes back to zeros if the accumulation's count is 0.
  bool began_as_zeros_ = false;
  bool non_finite_leftover_ = false;
  std::optional<double> shown_factor_;
  /// That of `.grad`, when lockstep last left it to the user.
  WriteMark mark_;
};

}  // namespace lockstep::detail
