#include "reducer.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

/// What the ranks tell each other at the end of an accumulation.
struct Reducer::Summary {
  static constexpr char kUsed = 1;
  static constexpr char kLate = 2;

  bool has(const ParameterState& parameter, char flag) const {
    return (flags[parameter.index] & flag) != 0;
  }

  Totals totals;
  /// Whether any rank has a `loss_sum`.
  bool has_loss = false;
  /// One for each parameter, for all ranks together.
  std::string flags;
};

Terms& Terms::operator+=(const Terms& other) {
  count += other.count;
  if (other.loss_sum.defined()) {
    loss_sum = loss_sum.defined() ? loss_sum + other.loss_sum : other.loss_sum;
  }
  return *this;
}

Reducer::Reducer(Replica& replica, Layout& layout, NonFiniteCheck& non_finite)
    : replica_(replica),
      layout_(layout),
      non_finite_(non_finite),
      places_(replica.parameters().size()),
      awaited_(replica.parameters().size()) {
  for (ParameterState& parameter : replica.parameters()) {
    gradients_.emplace_back(parameter, layout.shows_reduced_gradients());
  }
}

void Reducer::add_buckets(const std::vector<ParameterState*>& parameters) {
  for (Bucket* bucket : layout_.add_buckets(parameters)) {
    const auto place = static_cast<uint32_t>(queue_.size());
    for (const ParameterState* parameter : bucket->parameters()) {
      places_[parameter->index] = place;
      gradient(*parameter).prepare();
    }
    queue_.push_back({bucket});
    // Backward runs roughly against the order in which the parameters were registered.
    order_.insert(order_.begin(), place);
  }
}

Reducer::Queued* Reducer::queued(const ParameterState& parameter) {
  const std::optional<uint32_t> place = places_[parameter.index];
  return place ? &queue_[*place] : nullptr;
}

Scope Reducer::no_sync() {
  ++no_sync_depth_;
  return {nullptr, [this](void*) { --no_sync_depth_; }};
}

void Reducer::close_accumulation() {
  form_.reset();
  terms_ = {};
  interrupted_ = false;
  equalized_at_.reset();
}

void Reducer::notice_edits() {
  bool dropped = false;
  for (Gradient& gradient : gradients_) dropped |= gradient.notice_edits(interrupted_);
  if (!dropped) return;
  std::ranges::for_each(gradients_, &Gradient::look_for_zeros);
  if (std::ranges::any_of(gradients_, &Gradient::is_local)) return;
  close_accumulation();
  non_finite_.forget();
}

void Reducer::begin(Form form, Terms terms) {
  notice_edits();
  if (form_.value_or(form) != form &&
      (terms_.count > 0 || std::ranges::any_of(gradients_, &Gradient::is_local))) {
    throw std::invalid_argument(
        "loss.backward() and ddp.backward(loss_sum, count) were mixed within one accumulation. Use "
        "the same form inside no_sync and after it.");
  }
  for (const ParameterState& parameter : replica_.parameters()) {
    parameter.check_unchanged();
    if (gradient(parameter).state() != GradientState::reduced) continue;
    if (layout_.shows_reduced_gradients()) continue;
    throw std::invalid_argument(fmt::format(
        "the sharded gradient of \"{}\" has not been used. With sharding, call step() or "
        "zero_grad() on a lockstep::AdamW or SGD after each synchronised backward, and accumulate "
        "under no_sync. The zero_grad of a module, or of torch::optim::Optimizer, cannot see it.",
        parameter.name));
  }

  for (Queued& each : queue_) each.awaited = 0;
  for (const ParameterState& parameter : replica_.parameters()) {
    // A NaN that is left over from a skipped step must not count against the next one.
    if (!form_) {
      gradient(parameter).check_leftover(parameter.tensor.grad().defined() &&
                                         non_finite_.last_was_bad());
    }
    gradient(parameter).begin(/*set_aside=*/form == Form::exact);
    Queued* const bucket = queued(parameter);
    awaited_[parameter.index] = bucket != nullptr && parameter.tensor.requires_grad();
    if (awaited_[parameter.index]) ++bucket->awaited;
  }
  filled_.clear();
  weight_casts_.clear();
  form_ = form;
  terms_of_backward_ = std::move(terms);
  in_backward_ = true;
  interrupted_ = false;
}

void Reducer::after_accumulate(ParameterState& parameter) {
  Queued* const bucket = queued(parameter);
  gradient(parameter).after_accumulate(bucket != nullptr && bucket->sent);
  if (bucket == nullptr || !awaited_[parameter.index]) return;
  awaited_[parameter.index] = false;
  if (--bucket->awaited == 0) filled_.push_back(static_cast<uint32_t>(bucket - queue_.data()));
}

at::Tensor Reducer::lend(const ParameterState& parameter) {
  const Queued* const bucket = queued(parameter);
  return bucket == nullptr || bucket->sent ? at::Tensor() : gradient(parameter).lend();
}

size_t Reducer::ready() const {
  size_t count = sent_;
  while (count < order_.size() && queue_[order_[count]].awaited == 0) ++count;
  return count;
}

PendingWork Reducer::post(const Collective& collective, std::string_view label) {
  same_batch_.inspect(collective.input);
  return replica_.communicator().post(non_finite_.inspected(collective),
                                      {.label = label, .site = replica_.site()});
}

void Reducer::move_into_buckets(const std::vector<ParameterState*>& parameters) {
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> values;
  for (const ParameterState* parameter : parameters)
    gradient(*parameter).move_into_bucket(places, values);
  if (places.empty()) return;
  const c10::Device device = places[0].device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  for (const at::Tensor& each : values) each.record_stream(stream);
  at::_foreach_copy_(places, values);
}

void Reducer::send(Bucket& bucket) {
  if (Queued* const entry = queued(*bucket.parameters().front())) {
    move_into_buckets(bucket.parameters());
    for (const ParameterState* parameter : bucket.parameters()) gradient(*parameter).send();
    entry->sent = true;
  }
  bucket.send([&](const Collective& collective) { return post(collective, bucket.label()); },
              replica_.options().compression);
}

void Reducer::send_first(size_t count) {
  while (sent_ < std::min(count, order_.size())) send(*queue_[order_[sent_++]].bucket);
}

void Reducer::pause() {
  layout_.end_backward();
  weight_casts_.clear();
  for (const Queued& each : queue_) move_into_buckets(each.bucket->parameters());
  for (Gradient& gradient : gradients_) gradient.pause();
  terms_ += std::exchange(terms_of_backward_, {});
  in_backward_ = false;
}

Reducer::Summary Reducer::exchange_summaries(Site site, std::vector<std::string>& notes) {
  Summary summary;
  for (const Gradient& gradient : gradients_) {
    summary.flags += static_cast<char>((gradient.is_used() ? Summary::kUsed : 0) |
                                       (gradient.is_late() ? Summary::kLate : 0));
  }
  std::vector<uint32_t> order = order_;
  std::ranges::stable_sort(order, {}, [&](uint32_t place) {
    return std::ranges::find(filled_, place) - filled_.begin();
  });
  const bool exact = form_ == Form::exact;
  const Terms own = Terms(terms_) += terms_of_backward_;
  summary.totals.loss_sum = own.loss_sum;
  const auto messages = replica_.communicator().gather(
      {.operation = (exact ? "the end of ddp.backward" : "the end of loss.backward") +
                    replica_.label_suffix(),
       .site = site},
      wire::pack(exact ? own.count : 1.0, own.loss_sum.defined(), summary.flags, notes.front(),
                 order));

  notes.resize(messages.size());
  // Counting down leaves us with rank 0's order.
  for (int rank = static_cast<int>(messages.size()) - 1; rank >= 0; --rank) {
    double count = 0;
    bool has_loss = false;
    std::string_view flags;
    wire::unpack(messages[rank], count, has_loss, flags, notes[rank], order_);
    summary.totals.count += count;
    summary.has_loss |= has_loss;
    if (count > 0) summary.totals.first_rank = rank;
    std::ranges::transform(summary.flags, flags, summary.flags.begin(), std::bit_or<char>());
  }
  return summary;
}

// The second round, for gradients that no bucket took along: they arrived after it had left, as in
// a re-entrant backward, or their parameter has been unfrozen and has no bucket yet.
void Reducer::sum_late_gradients(const Summary& summary) {
  std::vector<ParameterState*> unfrozen;
  std::vector<Bucket*> unsent;
  for (ParameterState& parameter : replica_.parameters()) {
    if (!summary.has(parameter, Summary::kLate)) continue;
    if (parameter.bucket == nullptr) {
      unfrozen.push_back(&parameter);
    } else if (parameter.bucket->absorbs()) {
      if (std::ranges::count(unsent, parameter.bucket) == 0) unsent.push_back(parameter.bucket);
    } else {
      const at::Tensor sum = gradient(parameter).take_late();
      post({Collective::Kind::all_reduce, sum, sum},
           fmt::format("the late gradient of \"{}\"", parameter.name))
          .wait();
      // Of a reduce-scattered bucket only this rank's slice counts, and it gets its part too.
      parameter.part_of(parameter.bucket->gradients()).add_(sum);
    }
  }
  const size_t known = queue_.size();
  add_buckets(unfrozen);
  for (size_t place = known; place < queue_.size(); ++place) unsent.push_back(queue_[place].bucket);
  for (Bucket* bucket : unsent) {
    send(*bucket);
    bucket->wait();
  }
}

Reducer::Summary Reducer::sum_over_ranks(Site site, std::vector<std::string>& notes) {
  layout_.end_backward();
  send_first(order_.size());
  Summary summary = exchange_summaries(site, notes);
  for (const auto& bucket : layout_.buckets()) bucket->wait();
  sum_late_gradients(summary);
  return summary;
}

Totals Reducer::finish(Site site, const std::optional<Totals>& leaders,
                       std::vector<std::string>& notes) {
  Summary summary = sum_over_ranks(site, notes);
  if (summary.has_loss) {
    at::Tensor& sum = summary.totals.loss_sum;
    const auto options = at::dtype(at::kDouble).device(replica_.group().device());
    sum = sum.defined() ? sum.clone() : at::zeros({}, options);
    replica_.communicator().run({Collective::Kind::all_reduce, sum, sum},
                                {.label = "the loss of backward_mean"});
  }
  same_batch_.conclude(replica_.communicator(), site);
  const Totals totals = leaders.value_or(summary.totals);
  const bool divides = layout_.shows_reduced_gradients();
  undivided_by_ = divides ? 1 : totals.divisor();
  std::vector<at::Tensor> sums;
  for (Queued& each : queue_) {
    each.sent = false;
    if (divides && totals.divisor() != 1) sums.push_back(each.bucket->gradients());
  }
  if (!sums.empty()) at::_foreach_div_(sums, totals.divisor());
  for (const ParameterState& parameter : replica_.parameters()) {
    gradient(parameter).publish(totals.count > 0 && summary.has(parameter, Summary::kUsed));
  }
  if (totals.count == 0) {
    for (const auto& bucket : layout_.buckets()) bucket->drop_gradients();
    non_finite_.forget();
  }
  weight_casts_.clear();
  sent_ = 0;
  in_backward_ = false;
  close_accumulation();
  return totals;
}

void Reducer::take_back_buckets() {
  for (Queued& each : queue_) {
    if (!std::exchange(each.sent, false)) continue;
    each.bucket->wait();
    each.bucket->take_back();
    for (const ParameterState* parameter : each.bucket->parameters()) {
      gradient(*parameter).take_back();
    }
  }
  sent_ = 0;
}

void Reducer::abandon() {
  terms_of_backward_ = {};
  layout_.abandon_backward();
  take_back_buckets();
  pause();
  interrupted_ = form_ && syncs();
}

Totals Reducer::equalize(const std::optional<Totals>& leaders) {
  const Form form = form_.value_or(Form::mean);
  begin(form);
  std::vector<std::string> notes(1);
  const Summary summary = sum_over_ranks(replica_.site(), notes);
  const Totals totals = leaders.value_or(summary.totals);
  take_back_buckets();
  // Each rank now has 1/N of the sum.
  const double factor = replica_.communicator().size() / totals.divisor();
  for (Gradient& gradient : gradients_) gradient.show_scaled(form == Form::exact ? factor : 1);
  abandon();
  equalized_at_ = replica_.drift().own_checksums();
  return totals;
}

// LibTorch's SGD writes through `.data()`, so only the values show its step.
void Reducer::notice_stock_step() {
  const auto before = std::exchange(equalized_at_, {});
  if (!before || *before == replica_.drift().own_checksums()) return;
  for (Gradient& gradient : gradients_) gradient.keep_shown();
  close_accumulation();
}

Reduction Reducer::reduction(const std::vector<ParameterState*>& parameters) {
  // Where each rank has the whole gradient, ranks with other thread counts still round differently.
  Reduction result{
      .gradients = std::vector<at::Tensor>(gradients_.size()),
      .divisor = undivided_by_,
      .combine_squares = layout_.shows_reduced_gradients() ? Reduce::max : Reduce::sum};
  bool reduced = false;
  bool edited = false;
  bool leftover = false;
  for (const ParameterState* parameter : parameters) {
    const Gradient& own = gradient(*parameter);
    result.gradients[parameter->index] = own.own_reduced();
    if (!result.gradients[parameter->index].defined()) continue;
    reduced |= own.state() != GradientState::zero;
    edited |= layout_.shows_reduced_gradients() && own.was_edited();
    leftover |= own.has_non_finite_leftover();
  }
  // The verdict is about the gradients as they were reduced. It says nothing of a NaN from an
  // earlier backward, and it no longer holds if the user has removed the NaN.
  result.found_inf = reduced ? non_finite_.found_inf() : at::zeros_like(non_finite_.found_inf());
  if (leftover) {
    result.found_inf = any_non_finite(result.gradients, replica_.group().device());
  } else if (edited && !non_finite_.known_to_be_finite()) {
    result.found_inf =
        result.found_inf * any_non_finite(result.gradients, replica_.group().device());
  }
  return result;
}

void Reducer::after_step(const std::vector<ParameterState*>& parameters) {
  if (layout_.shows_reduced_gradients()) {
    for (const ParameterState* parameter : parameters) gradient(*parameter).step();
    return;
  }
  for (Gradient& gradient : gradients_) gradient.step();
  for (const auto& bucket : layout_.buckets()) bucket->drop_gradients();
}

void Reducer::zero_grad(bool set_to_none) {
  for (Gradient& gradient : gradients_) gradient.zero_hidden(set_to_none);
  for (const auto& bucket : layout_.buckets()) bucket->drop_gradients();
  close_accumulation();
  non_finite_.forget();
}

void Reducer::detach() {
  for (Gradient& gradient : gradients_) gradient.detach();
}

}  // namespace lockstep::detail
