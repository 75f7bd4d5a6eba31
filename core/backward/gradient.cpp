#include "gradient.h"

#include <fmt/format.h>

#include <lockstep/core/backward/autograd.h>

namespace lockstep::detail {
namespace {

at::Tensor dense(const at::Tensor& gradient) { return gradient.detach().to_dense(); }

bool is_all_zeros(const at::Tensor& gradient) { return !dense(gradient).any().item<bool>(); }

}  // namespace

void Gradient::apply(Event event) {
  using enum GradientState;
  constexpr std::nullopt_t never = std::nullopt;
  // clang-format off
  constexpr std::array<std::array<std::optional<GradientState>, 8>, 6> kNext{{
      //             accumulate  send   take_back  reduce   step     clear  zero  assign
      /* none    */ {local,      none,  local,     reduced, none,    none,  none, reduced},
      /* zero    */ {local,      sent,  local,     reduced, zero,    none,  zero, reduced},
      /* local   */ {local,      sent,  local,     reduced, applied, none,  zero, local},
      /* sent    */ {sent,       never, local,     reduced, never,   none,  zero, never},
      /* reduced */ {local,      sent,  never,     reduced, applied, none,  zero, reduced},
      /* applied */ {local,      sent,  never,     reduced, applied, none,  zero, reduced},
  }};
  // clang-format on
  const auto next = kNext[static_cast<size_t>(state_)][static_cast<size_t>(event)];
  if (!next) {
    throw std::logic_error(
        fmt::format("lockstep has a bug: the gradient of \"{}\" got event {} in state {}.",
                    parameter_.name, static_cast<int>(event), static_cast<int>(state_)));
  }
  state_ = *next;
}

bool Gradient::is_used() const {
  return is_local() ||
         (state_ == GradientState::zero && !shows_reduced_ && parameter_.bucket != nullptr);
}

bool Gradient::is_late() const {
  const Bucket* const bucket = parameter_.bucket;
  if (!is_local()) return false;
  return bucket == nullptr || late_.defined() ||
         (bucket->absorbs() && bucket->gradients().defined());
}

BucketWindow& Gradient::window() {
  if (window_) return *window_;
  return window_.emplace(parameter_.part_of(parameter_.bucket->gradients()));
}

bool Gradient::is_in_bucket(const at::Tensor& gradient) const {
  return window_ && window_->holds(gradient) && parameter_.is_laid_out(gradient);
}

at::Tensor Gradient::overwritable_place() {
  window().vacate();
  return parameter_.on(window().storage());
}

void Gradient::prepare() {
  if (!parameter_.bucket->absorbs()) window().vacate();
  if (!placeholder_.defined()) {
    placeholder_ = parameter_.unavailable(
        parameter_.bucket->absorbs()
            ? fmt::format("the gradient of \"{}\" is fully sharded, so .grad cannot be used. Clip "
                          "it with the clip_norm of lockstep's optimizer, and zero it with that "
                          "optimizer's own zero_grad.",
                          parameter_.name)
            : fmt::format("the gradient of \"{}\" is being reduced over the ranks. Use .grad after "
                          "backward has returned.",
                          parameter_.name));
  }
}

void Gradient::cover() {
  if (!placeholder_.defined()) prepare();
  grad() = placeholder_;
  covered_ = true;
}

void Gradient::uncover() {
  if (std::exchange(covered_, false) && grad().is_same(placeholder_)) grad().reset();
}

void Gradient::refuse_write() const {
  throw std::invalid_argument(
      fmt::format("the gradient of \"{}\" is sharded, so .grad cannot be written. Change the "
                  "gradient with register_hook, or train without sharding.",
                  parameter_.name));
}

bool Gradient::notice_uncovered() {
  if (grad().is_same(placeholder_)) return false;
  if (grad().defined()) refuse_write();
  covered_ = false;
  parameter_.bucket->drop_gradient(parameter_);
  apply(Event::clear);
  return true;
}

bool Gradient::notice_local_edits(bool interrupted, bool suspect) {
  at::Tensor& gradient = grad();
  const bool written = gradient.defined() && (suspect || was_edited());
  const auto factor = std::exchange(shown_factor_, {});
  if (gradient.defined() && !(written && is_all_zeros(gradient))) {
    if (interrupted && !shows_reduced_ && was_edited()) refuse_write();
    if (factor && earlier_.defined()) gradient.sub_(earlier_);
    if (factor) gradient.div_(*factor);
    return false;
  }
  apply(gradient.defined() ? Event::zero : Event::clear);
  if (!shows_reduced_) gradient.reset();
  earlier_.reset();
  return true;
}

bool Gradient::notice_edits(bool interrupted) {
  if (covered_) return notice_uncovered();
  if (is_local()) return notice_local_edits(interrupted, /*suspect=*/false);
  if (shows_reduced_) {
    if (!grad().defined()) apply(Event::clear);
    if (grad().defined() && state_ == GradientState::none) apply(Event::assign);
  } else if (grad().defined() && parameter_.tensor.requires_grad()) {
    // Zeros are what `zero_grad(false)` makes of a gradient from before the model was attached.
    if (!is_all_zeros(grad())) refuse_write();
    grad().reset();
    apply(Event::assign);
    apply(Event::zero);
  }
  return false;
}

void Gradient::look_for_zeros() {
  if (is_local() && !covered_) notice_local_edits(/*interrupted=*/false, /*suspect=*/true);
}

bool Gradient::was_edited() const {
  return WriteMark(grad()) != mark_ || (is_in_bucket(grad()) && window_->maybe_written());
}

void Gradient::watch_for_edits() {
  mark_ = WriteMark(grad());
  if (is_in_bucket(grad())) window().watch();
}

void Gradient::check_leftover(bool suspect) {
  if (!shows_reduced_ || !grad().defined()) {
    non_finite_leftover_ = false;
  } else if (suspect || (non_finite_leftover_ && was_edited())) {
    non_finite_leftover_ = !dense(grad()).isfinite().all().item<bool>();
    watch_for_edits();
  }
}

void Gradient::begin(bool set_aside) {
  if (is_local()) return;
  if (!shows_reduced_) {
    if (state_ == GradientState::applied) apply(Event::clear);
    began_as_zeros_ = state_ == GradientState::zero;
  } else if (grad().defined() && (set_aside || non_finite_leftover_)) {
    earlier_ = std::exchange(grad(), {});
    apply(Event::clear);
  }
}

void Gradient::put_back() {
  if (is_local() || !earlier_.defined()) return;
  grad() = std::exchange(earlier_, {});
  apply(Event::assign);
}

at::Tensor Gradient::lend() {
  const Bucket* const bucket = parameter_.bucket;
  const bool unused = !shows_reduced_ && state_ == GradientState::reduced;
  if (bucket == nullptr || bucket->absorbs() || unused || grad().defined() || window().in_use() ||
      !parameter_.unchanged()) {
    return {};
  }
  return overwritable_place();
}

void Gradient::before_accumulate() {
  uncover();
  is_fresh_ = !grad().defined();
}

void Gradient::after_accumulate(bool bucket_has_left) {
  Bucket* const bucket = parameter_.bucket;
  at::Tensor& gradient = grad();
  const bool arrived = gradient.defined();
  if (arrived) apply(Event::accumulate);
  if (arrived && !shows_reduced_ && gradient.requires_grad()) {
    gradient = gradient.detach();
    throw std::invalid_argument(fmt::format(
        "the gradient of \"{}\" is sharded, so backward cannot give it a graph with create_graph. "
        "Take derivatives of derivatives with torch::autograd::grad.",
        parameter_.name));
  }
  if (bucket == nullptr) return;  // It was frozen, and the ranks have yet to agree on its bucket.

  if (bucket->absorbs()) {
    if (arrived) bucket->absorb(parameter_, gradient);
    if (is_local()) cover();
  } else if (bucket_has_left) {
    if (arrived) late_ = late_.defined() ? late_ + dense(gradient) : dense(gradient);
    if (state_ == GradientState::local) apply(Event::send);
    if (is_local()) cover();
  } else if (arrived && is_fresh_ && !gradient.requires_grad() && !is_in_bucket(gradient)) {
    awaits_move_ =
        gradient.is_cuda() && gradient.layout() == at::kStrided && parameter_.is_laid_out(gradient);
    if (!awaits_move_) gradient = overwritable_place().copy_(dense(gradient));
  }
}

void Gradient::move_into_bucket(std::vector<at::Tensor>& places, std::vector<at::Tensor>& values) {
  at::Tensor& gradient = grad();
  // A hook may have replaced it since, or may still hold it.
  if (!std::exchange(awaits_move_, false) || !gradient.defined() || gradient.use_count() > 1 ||
      gradient.requires_grad() || gradient.layout() != at::kStrided ||
      !parameter_.is_laid_out(gradient) || is_in_bucket(gradient)) {
    return;
  }
  values.push_back(memory_of(gradient));
  gradient = overwritable_place();
  places.push_back(memory_of(gradient));
}

void Gradient::pause() {
  put_back();
  const Bucket* const bucket = parameter_.bucket;
  if (bucket != nullptr && bucket->absorbs()) {
    // The slice has other ranks' gradients too, which this rank's `zero_grad` has to drop.
    if (bucket->holds_gradients() && parameter_.tensor.requires_grad()) cover();
  } else if (is_local()) {
    watch_for_edits();
  }
}

void Gradient::send() {
  if (!grad().defined() || (!shows_reduced_ && !is_local())) {
    window().vacate();
    window().memory().zero_();
    return;
  }
  before_send_ = grad();
  if (!is_in_bucket(before_send_)) overwritable_place().copy_(dense(before_send_));
  cover();
  apply(Event::send);
}

at::Tensor Gradient::take_late() {
  at::Tensor flat = at::zeros_like(window().memory());
  if (late_.defined()) parameter_.shaped(flat).copy_(std::exchange(late_, {}));
  return flat;
}

// A tensor that the user has put in `.grad`, or still holds from before, gets the bucket's values,
// as it would from autograd.
at::Tensor Gradient::collect_from_bucket() {
  at::Tensor before = std::exchange(before_send_, {});
  if (is_in_bucket(before)) return before;
  at::Tensor values = parameter_.on(window().storage());
  if (!before.defined() || before.layout() != at::kStrided) return values;
  if (!before.requires_grad()) return before.copy_(values);
  forbid_backward(
      values, fmt::format("the gradient of \"{}\" has been reduced over the ranks, and so has lost "
                          "the graph that create_graph gave it. Take derivatives of derivatives "
                          "with torch::autograd::grad.",
                          parameter_.name));
  return values;
}

void Gradient::publish(bool used) {
  uncover();
  late_.reset();
  if (used && shows_reduced_) {
    grad() = collect_from_bucket();
    if (const at::Tensor earlier = std::exchange(earlier_, {}); earlier.defined()) {
      grad() = earlier.layout() == at::kStrided ? earlier.add_(grad()) : grad().add_(earlier);
    }
    watch_for_edits();
  } else if (is_local()) {
    grad().reset();
    before_send_.reset();
    apply(began_as_zeros_ ? Event::zero : Event::clear);
  }
  if (!shows_reduced_ && window_ && window_->in_use()) {
    window_->revoke(fmt::format(
        "this tensor was the gradient of \"{}\" under no_sync, which has been sharded since. Clone "
        "it before the synchronised backward, or train without sharding.",
        parameter_.name));
  }
  used ? apply(Event::reduce) : put_back();
}

void Gradient::take_back() {
  const bool user_dropped_it = covered_ && !grad().is_same(placeholder_);
  // Even if this rank had no gradient, it now has a part of the other ranks'.
  if (!is_local() && is_all_zeros(window().memory())) return;
  uncover();
  apply(Event::take_back);
  if (!window().storage()) window().vacate();
  const at::Tensor gradient = collect_from_bucket();
  if (late_.defined()) gradient.add_(std::exchange(late_, {}));
  if (!user_dropped_it) grad() = gradient;
}

void Gradient::show_scaled(double factor) {
  if (!is_local() || !grad().defined()) return;
  shown_factor_ = factor;
  grad().mul_(factor);
  if (earlier_.defined()) grad().add_(earlier_);
}

void Gradient::keep_shown() {
  if (!std::exchange(shown_factor_, {})) return;
  earlier_.reset();
  apply(Event::reduce);
}

at::Tensor Gradient::own_reduced() const {
  if (shows_reduced_) {
    const at::Tensor& gradient = grad();
    if (!gradient.defined()) return {};
    if (parameter_.is_laid_out(gradient)) return memory_of(gradient);
    const auto options = parameter_.tensor.options();
    return memory_of(
        at::empty_strided(parameter_.sizes, parameter_.strides, options).copy_(dense(gradient)));
  }
  // `notice_edits` has passed over a frozen parameter.
  if (grad().defined() && !covered_ && !is_all_zeros(grad())) refuse_write();
  if (state_ == GradientState::reduced) return parameter_.bucket->own_gradient(parameter_);
  if (!is_used()) return {};
  return at::zeros_like(parameter_.bucket->own_gradient(parameter_));
}

// A step uses a sharded gradient up, and so its zeros too. Most routes of `zero_grad` could not.
void Gradient::step() {
  if (!shows_reduced_ && state_ == GradientState::zero) apply(Event::reduce);
  apply(Event::step);
}

void Gradient::zero_hidden(bool set_to_none) {
  if (shows_reduced_) return;
  uncover();
  if (grad().defined()) apply(Event::assign);
  grad().reset();
  apply(set_to_none ? Event::clear : Event::zero);
}

void Gradient::detach() {
  uncover();
  if (!earlier_.defined()) return;
  if (!grad().defined()) grad() = earlier_;
  earlier_.reset();
}

}  // namespace lockstep::detail
