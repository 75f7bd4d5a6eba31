#pragma once

#include <lockstep/core/tensors/storage.h>

namespace lockstep::detail {

struct Parameter;

/// Where a parameter's gradient stands. docs/architecture.md draws the transitions.
enum class GradientState : uint8_t {
  none,         ///< There is no gradient, and the optimizer leaves the parameter alone.
  zero,         ///< `zero_grad(false)` has zeroed it. The optimizer still takes a step.
  local,        ///< This rank has added to it since the last reduction.
  sent,         ///< Its bucket is being summed over the ranks.
  late,         ///< Some of it came after its bucket had left, and needs a second round.
  interrupted,  ///< A synchronised backward has thrown, so it is hidden until the next backward.
  reduced,      ///< It is summed over the ranks.
  applied,      ///< A step has used up a sharded gradient, and `zero_grad` has to follow.
};

/// What an optimizer gets of one parameter's gradient.
struct ReducedGradient {
  /// This rank's shard, where it lies. It is undefined if no rank used the parameter.
  at::Tensor values = {};
  /// The same numbers as a flat tensor, which may be a copy.
  at::Tensor flat = {};
  /// Whether the latest reduction produced it, and whether the user has edited it since.
  bool is_sum = false;
  bool was_edited = false;
  /// Whether it still has a NaN or an infinity from an earlier reduction.
  bool has_earlier_nan = false;
};

/// The one owner of a parameter's gradient. This base class moves the values between `.grad` and
/// the bucket, and notices what the user has done to `.grad` in between. Each layout derives a
/// class that says what becomes of the sum.
///
/// While the values are not in `.grad`, it holds a placeholder that throws. So nobody takes the
/// gradient for missing, and a `zero_grad` by any route shows.
class Gradient {
 public:
  /// How a backward starts.
  struct Start {
    /// Whether it is the first of an accumulation, and whether the reduction before that had a NaN.
    bool is_first;
    bool follows_nan;
  };

  explicit Gradient(Parameter& parameter) : parameter_(parameter) {}
  virtual ~Gradient() = default;

  GradientState state() const { return state_; }
  /// Whether this rank has added something that is not reduced yet.
  bool is_pending() const;
  /// Whether `.grad` has values.
  bool is_shown() const { return grad().defined() && !is_hidden(); }
  /// Whether this rank gives the parameter a gradient in the reduction that is ending.
  virtual bool is_used() const { return is_pending(); }
  /// Whether some of it has to go in the second round.
  virtual bool is_late() const;

  /// Preallocates the view of the bucket and the placeholder. If they were made during backward,
  /// they would lie between the activations and fragment the heap.
  void prepare();
  /// Catches up with what the user has done to `.grad`, and returns whether that dropped the
  /// gradient. With `reads_values` it also detects zeroing through `.data()`, which does not bump
  /// the version.
  bool notice_edits(bool reads_values);

  // The stops of one backward, in order.

  /// Sets the gradient of an earlier accumulation aside. Returns whether it has kept one that
  /// `has_earlier_nan` cannot tell of.
  virtual bool begin(const Start& start) = 0;
  /// The gradient's place in the bucket, for an operator to compute into. It is undefined if that
  /// place is taken.
  at::Tensor lend();
  void before_accumulate();
  virtual void after_accumulate();
  /// On a GPU a new gradient waits outside its bucket, so that one launch can copy them all. This
  /// adds its copy to that launch.
  void move_into_bucket(Copies& copies);
  /// The backward has ended without a reduction.
  virtual void pause();
  /// Completes its place in the bucket, which is about to leave.
  virtual void send();
  /// Takes what came after the bucket had left, as a flat tensor. It is zeros if nothing did.
  at::Tensor take_late();
  /// The reduction is over, and `used` says whether any rank had a gradient. The sum still has to
  /// be divided by `divisor`.
  virtual void publish(bool used, double divisor) = 0;
  virtual ReducedGradient reduced() const = 0;
  /// lockstep's optimizer has taken, or skipped, its step.
  virtual void step() {}
  /// Comes before LibTorch's `zero_grad`, which cannot zero a placeholder.
  virtual void zero(bool /*set_to_none*/) { resume(); }
  /// Comes after it.
  virtual void hide_zeros() {}

  /// A synchronised backward has thrown. This hides the gradient, so that no optimizer can take it
  /// for reduced. If its bucket has come back, the values are taken from there.
  void interrupt(bool from_bucket);
  /// Puts an interrupted gradient back in `.grad`.
  void resume();
  /// Leaves no placeholder behind in a model that is being detached.
  virtual void detach();

 protected:
  enum class Event : uint8_t {
    accumulate,
    send,
    miss,
    interrupt,
    resume,
    reduce,
    step,
    zero,
    clear
  };

  /// What the placeholder throws, and the reason that is given if it is overwritten.
  virtual std::string why_hidden() const = 0;
  virtual const char* why_unwritable() const { return "not reduced yet"; }
  /// The user may have assigned a tensor to `.grad`, or reset it, while nothing was pending.
  virtual void notice_assignment() = 0;
  /// The user has zeroed or reset the gradient, so whatever else holds its values must let go.
  virtual void forget_values() {}
  /// Whether `.grad` has values that belong in the bucket.
  virtual bool has_values_to_send() const { return grad().defined(); }

  void apply(Event event);
  at::Tensor& grad() const;
  bool is_hidden() const { return shown_placeholder_.defined(); }
  void hide();
  void show();
  void watch_for_edits();
  bool was_edited() const;
  at::Tensor collect_from_bucket();
  [[noreturn]] void refuse_write() const;
  static bool is_all_zeros(const at::Tensor& gradient);

  Parameter& parameter_;
  std::optional<BucketWindow> window_;
  /// The tensor that was `.grad` before it was hidden.
  at::Tensor hidden_values_;

 private:
  bool is_in_bucket(const at::Tensor& gradient) const;
  at::Tensor overwritable_place();

  GradientState state_ = GradientState::none;
  at::Tensor placeholder_;
  at::Tensor shown_placeholder_;
  at::Tensor late_values_;
  /// Whether `.grad` was undefined before autograd added to it, so that no user holds it.
  bool is_fresh_ = false;
  bool awaits_move_ = false;
  /// The storage and version of `.grad` after our last write.
  WriteMark mark_;
};

}  // namespace lockstep::detail
