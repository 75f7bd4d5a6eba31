#include "gradient.h"

#include <fmt/format.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {
namespace {

at::Tensor dense(const at::Tensor& gradient) { return gradient.detach().to_dense(); }

}  // namespace

void Gradient::apply(Event event) {
  using enum GradientState;
  constexpr std::nullopt_t no = std::nullopt;
  // clang-format off
  constexpr std::array<std::array<std::optional<GradientState>, 9>, 8> kNext{{
      //                 accumulate  send  miss  interrupt    resume  reduce   step     zero  clear
      /* none        */ {local,      no,   late, interrupted, no,     reduced, no,      zero, none},
      /* zero        */ {local,      no,   late, interrupted, no,     reduced, no,      zero, none},
      /* local       */ {local,      sent, late, interrupted, no,     reduced, no,      zero, none},
      /* sent        */ {no,         no,   late, interrupted, no,     reduced, no,      zero, none},
      /* late        */ {no,         no,   late, interrupted, no,     reduced, no,      zero, none},
      /* interrupted */ {no,         no,   no,   no,          local,  no,      no,      zero, none},
      /* reduced     */ {no,         no,   no,   no,          no,     reduced, applied, zero, none},
      /* applied     */ {no,         no,   no,   no,          no,     no,      no,      zero, none},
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

bool Gradient::is_pending() const {
  return state_ >= GradientState::local && state_ <= GradientState::interrupted;
}

bool Gradient::is_late() const {
  return state_ == GradientState::late || (is_pending() && parameter_.bucket == nullptr);
}

at::Tensor& Gradient::grad() const { return parameter_.tensor.mutable_grad(); }

bool Gradient::is_all_zeros(const at::Tensor& gradient) {
  return !dense(gradient).any().item<bool>();
}

void Gradient::prepare() {
  window_.emplace(parameter_.part_of(parameter_.bucket->gradients())).vacate();
  placeholder_ = parameter_.unavailable(why_hidden());
}

void Gradient::hide() {
  if (!placeholder_.defined()) placeholder_ = parameter_.unavailable(why_hidden());
  grad() = shown_placeholder_ = placeholder_;
}

void Gradient::show() {
  if (grad().is_same(std::exchange(shown_placeholder_, {}))) grad().reset();
}

bool Gradient::is_in_bucket(const at::Tensor& gradient) const {
  return window_ && window_->holds(gradient) && parameter_.is_laid_out(gradient);
}

at::Tensor Gradient::overwritable_place() {
  window_->vacate();
  return parameter_.on(window_->storage());
}

void Gradient::watch_for_edits() {
  mark_ = WriteMark(grad());
  if (is_in_bucket(grad())) window_->watch();
}

bool Gradient::was_edited() const {
  return WriteMark(grad()) != mark_ || (is_in_bucket(grad()) && window_->maybe_written());
}

void Gradient::refuse_write() const {
  throw std::invalid_argument(fmt::format(
      "the gradient of \"{}\" is {}, so .grad cannot be written. Change it with register_hook.",
      parameter_.name, why_unwritable()));
}

bool Gradient::notice_edits(bool reads_values) {
  if (!is_hidden() && !is_pending()) {
    notice_assignment();
    return false;
  }
  if (grad().defined()) {
    if (grad().is_same(shown_placeholder_)) return false;
    if (is_hidden()) refuse_write();
    if (!(reads_values || was_edited()) || !is_all_zeros(grad())) return false;
  }
  apply(grad().defined() ? Event::zero : Event::clear);
  show();
  hidden_values_.reset();
  forget_values();
  return true;
}

at::Tensor Gradient::lend() {
  const bool is_free = window_ && !window_->in_use() && !parameter_.bucket->has_left &&
                       !grad().defined() && parameter_.unchanged();
  return is_free ? overwritable_place() : at::Tensor();
}

void Gradient::before_accumulate() {
  show();
  is_fresh_ = !grad().defined();
}

void Gradient::after_accumulate() {
  at::Tensor& gradient = grad();
  if (parameter_.bucket != nullptr && parameter_.bucket->has_left) {
    if (gradient.defined()) {
      late_values_ = late_values_.defined() ? late_values_ + dense(gradient) : dense(gradient);
      apply(Event::miss);
    }
    if (is_pending()) hide();
    return;
  }
  if (!gradient.defined()) return;
  apply(Event::accumulate);
  // A parameter that was frozen has no window until the ranks have agreed on its bucket.
  if (!window_ || !is_fresh_ || gradient.requires_grad() || is_in_bucket(gradient)) return;
  awaits_move_ = gradient.is_cuda() && parameter_.is_laid_out(gradient);
  if (!awaits_move_) gradient = overwritable_place().copy_(dense(gradient));
}

void Gradient::move_into_bucket(Copies& copies) {
  at::Tensor& gradient = grad();
  // A hook may have replaced it since, or may still hold it.
  if (!std::exchange(awaits_move_, false) || !gradient.defined() || gradient.use_count() > 1 ||
      gradient.requires_grad() || !parameter_.is_laid_out(gradient) || is_in_bucket(gradient)) {
    return;
  }
  const at::Tensor values = memory_of(gradient);
  values.record_stream(current_stream(values.device()));
  gradient = overwritable_place();
  copies.add(memory_of(gradient), values);
}

void Gradient::pause() {
  if (state_ == GradientState::local) watch_for_edits();
}

void Gradient::send() {
  if (!has_values_to_send()) {
    window_->vacate();
    window_->memory().zero_();
    return;
  }
  hidden_values_ = grad();
  if (!is_in_bucket(hidden_values_)) overwritable_place().copy_(dense(hidden_values_));
  hide();
  apply(Event::send);
}

at::Tensor Gradient::take_late() {
  at::Tensor flat = at::zeros_like(window_->memory());
  if (late_values_.defined()) parameter_.shaped(flat).copy_(std::exchange(late_values_, {}));
  return flat;
}

// A tensor that the user has put in `.grad`, or still holds from before, gets the bucket's values,
// as it would from autograd.
at::Tensor Gradient::collect_from_bucket() {
  at::Tensor before = std::exchange(hidden_values_, {});
  if (is_in_bucket(before)) return before;
  at::Tensor values = parameter_.on(window_->storage());
  if (!before.defined() || before.layout() != at::kStrided) return values;
  if (!before.requires_grad()) return before.copy_(values);
  forbid_backward(
      values, fmt::format("the gradient of \"{}\" has been reduced over the ranks, and so has lost "
                          "the graph that create_graph gave it. Take derivatives of derivatives "
                          "with torch::autograd::grad.",
                          parameter_.name));
  return values;
}

void Gradient::interrupt(bool from_bucket) {
  if (from_bucket) {
    // Even if this rank had no gradient, it may now have a part of the other ranks'.
    if (!is_pending() && is_all_zeros(window_->memory())) return;
    hidden_values_ = collect_from_bucket();
    if (late_values_.defined()) hidden_values_.add_(std::exchange(late_values_, {}));
  } else if (state_ == GradientState::local && !is_hidden() && grad().defined()) {
    hidden_values_ = grad();
  } else {
    return;
  }
  apply(Event::interrupt);
  // If the failure shows late, the user may have reset `.grad`, which `notice_edits` must see.
  if (is_hidden() && !grad().is_same(shown_placeholder_)) return;
  grad() = shown_placeholder_ = parameter_.unavailable(fmt::format(
      "the gradient of \"{}\" is not reduced, because backward has thrown. Repeat that backward, "
      "drop the gradients with zero_grad(true), or reduce the earlier micro-batches' with "
      "ddp.backward({{}}, 0).",
      parameter_.name));
}

void Gradient::resume() {
  if (state_ != GradientState::interrupted) return;
  apply(Event::resume);
  if (grad().is_same(std::exchange(shown_placeholder_, {}))) grad() = hidden_values_;
  hidden_values_.reset();
  watch_for_edits();
}

void Gradient::detach() {
  resume();
  show();
}

}  // namespace lockstep::detail
