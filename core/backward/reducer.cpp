#include "reducer.h"

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd/hooks.h>

namespace lockstep::detail {

/// What the ranks tell each other at the end of an accumulation, for all of them together.
struct Reducer::Summary {
  static constexpr char kUsed = 1;
  static constexpr char kLate = 2;
  static constexpr char kHooked = 4;

  bool has(const Parameter& parameter, char flag) const {
    return (flags[parameter.index] & flag) != 0;
  }

  Totals totals;
  bool has_loss = false;
  bool has_same_buffers = true;
  /// One for each parameter.
  std::string flags;
  /// By observer, and then by rank.
  std::vector<std::vector<std::string>> notes;
};

Totals& Totals::operator+=(const Totals& other) {
  count += other.count;
  if (other.loss_sum.defined())
    loss_sum = loss_sum.defined() ? loss_sum + other.loss_sum : other.loss_sum;
  return *this;
}

Reducer::Reducer(std::shared_ptr<Replica> replica)
    : replica_(std::move(replica)),
      non_finite_(std::make_shared<NonFiniteCheck>(*replica_)),
      post_([this](const Collective& collective, std::string_view label) {
        for (const auto& observer : replica_->observers) observer->on_send(collective.input);
        return replica_->communicator().post(non_finite_->inspected(collective),
                                             {.label = label, .site = replica_->site});
      }),
      awaited_(replica_->parameters.size()) {
  replica_->observers.push_back(non_finite_);
  add_buckets(replica_->select(
      [](const Parameter& each) { return each.bucket == nullptr && each.tensor.requires_grad(); }));
}

void Reducer::add_buckets(const std::vector<Parameter*>& parameters) {
  for (Bucket* bucket : replica_->layout->add_buckets(parameters)) {
    // Backward runs roughly against the order in which the parameters were registered.
    order_.insert(order_.begin(), buckets_.size());
    buckets_.push_back(bucket);
  }
}

Scope Reducer::no_sync() {
  ++no_sync_depth_;
  return defer([this] { --no_sync_depth_; });
}

void Reducer::close_accumulation() {
  divisor_.reset();
  totals_ = {};
  interrupted_ = false;
}

void Reducer::notice_edits() {
  bool dropped = false;
  for (Gradient& gradient : gradients()) dropped |= gradient.notice_edits(/*reads_values=*/false);
  if (!dropped) return;
  for (Gradient& gradient : gradients()) gradient.notice_edits(/*reads_values=*/true);
  if (std::ranges::any_of(gradients(), &Gradient::is_pending)) return;
  close_accumulation();
  non_finite_->forget();
}

void Reducer::begin(Divisor divisor, Totals added) {
  notice_edits();
  if (divisor_.value_or(divisor) != divisor &&
      (totals_.count > 0 || std::ranges::any_of(gradients(), &Gradient::is_pending))) {
    throw std::invalid_argument(
        "loss.backward() and ddp.backward(loss_sum, count) were mixed within one accumulation. Use "
        "the same form inside no_sync and after it.");
  }
  std::ranges::for_each(replica_->parameters, &Parameter::check_unchanged);
  // On a GPU the verdict may still be on its way, so it is asked for only if it can matter.
  const auto has_grad = [](const Parameter& each) { return each.gradient->is_shown(); };
  const bool follows_nan = !divisor_ && std::ranges::any_of(replica_->parameters, has_grad) &&
                           non_finite_->last_was_bad();
  for (const auto& bucket : replica_->layout->buckets()) bucket->gradients_awaited = 0;
  bool adds_to_shards = false;
  for (const Parameter& parameter : replica_->parameters) {
    parameter.gradient->resume();
    adds_to_shards |= parameter.gradient->begin({!divisor_, follows_nan});
    awaited_[parameter.index] = parameter.bucket != nullptr && parameter.tensor.requires_grad();
    if (awaited_[parameter.index]) ++parameter.bucket->gradients_awaited;
  }
  if (!divisor_) {
    const at::Tensor earlier = std::exchange(earlier_found_inf_, {});
    const at::Tensor& latest = non_finite_->found_inf();
    if (adds_to_shards)
      earlier_found_inf_ = earlier.defined() ? at::maximum(earlier, latest) : latest;
    drop_gradients();
  }
  filled_.clear();
  replica_->weight_casts.clear();
  divisor_ = divisor;
  added_by_backward_ = std::move(added);
  in_backward_ = true;
  interrupted_ = false;
}

void Reducer::after_accumulate(Parameter& parameter) {
  parameter.gradient->after_accumulate();
  if (!awaited_[parameter.index]) return;
  awaited_[parameter.index] = false;
  if (--parameter.bucket->gradients_awaited == 0) filled_.push_back(parameter.bucket);
}

size_t Reducer::ready() const {
  size_t count = sent_;
  while (count < order_.size() && buckets_[order_[count]]->gradients_awaited == 0) ++count;
  return count;
}

void Reducer::send_first(size_t count) {
  while (sent_ < std::min(count, order_.size())) send(*buckets_[order_[sent_++]]);
}

void Reducer::pause() {
  replica_->layout->end_backward(/*has_thrown=*/false);
  replica_->weight_casts.clear();
  for (Bucket* bucket : buckets_) bucket->collect_gradients();
  for (Gradient& gradient : gradients()) gradient.pause();
  totals_ += std::exchange(added_by_backward_, {});
  in_backward_ = false;
}

Reducer::Summary Reducer::exchange_summaries(Site site) {
  const Totals own = Totals(totals_) += added_by_backward_;
  Summary summary{.totals = {.loss_sum = own.loss_sum, .is_idle = own.count == 0}};
  for (const Parameter& parameter : replica_->parameters) {
    const Gradient& gradient = *parameter.gradient;
    const bool is_hooked = gradient.is_pending() && has_gradient_hooks(parameter.tensor);
    summary.flags += static_cast<char>((gradient.is_used() ? Summary::kUsed : 0) |
                                       (gradient.is_late() ? Summary::kLate : 0) |
                                       (is_hooked ? Summary::kHooked : 0));
  }
  std::vector<uint32_t> order = order_;
  std::ranges::stable_sort(order, {}, [&](uint32_t index) {
    return std::ranges::find(filled_, buckets_[index]) - filled_.begin();
  });
  std::vector<std::string> notes;
  for (const auto& observer : replica_->observers) notes.push_back(observer->note());
  const uint64_t own_buffers = replica_->buffers.refresh();
  replica_->layout->check_writes();
  replica_->late_checks.send();
  const bool counts = divisor_ == Divisor::count;
  const auto messages = replica_->communicator().gather(
      {.operation =
           (counts ? "the end of ddp.backward" : "the end of loss.backward") + replica_->suffix,
       .site = site},
      wire::pack(counts ? own.count : 1.0, own.loss_sum.defined(), own_buffers, summary.flags,
                 notes, order));

  summary.notes.assign(notes.size(), std::vector<std::string>(messages.size()));
  // Counting down leaves us with rank 0's order.
  for (int rank = static_cast<int>(messages.size()) - 1; rank >= 0; --rank) {
    double count = 0;
    bool has_loss = false;
    uint64_t buffers = 0;
    std::string_view flags;
    wire::unpack(messages[rank], count, has_loss, buffers, flags, notes, order_);
    summary.totals.count += count;
    if (count > 0) summary.totals.first_rank = rank;
    summary.has_loss |= has_loss;
    summary.has_same_buffers &= buffers == own_buffers;
    std::ranges::transform(summary.flags, flags, summary.flags.begin(), std::bit_or<char>());
    for (size_t index = 0; index < notes.size(); ++index) summary.notes[index][rank] = notes[index];
  }
  return summary;
}

// The second round is for gradients that no bucket took along. They came after it had left, as in a
// re-entrant backward, or their parameter has been unfrozen and has no bucket yet.
void Reducer::sum_late_gradients(const Summary& summary) {
  std::map<Bucket*, std::vector<Parameter*>> late;
  for (Parameter& parameter : replica_->parameters) {
    if (summary.has(parameter, Summary::kLate)) late[parameter.bucket].push_back(&parameter);
  }
  for (const auto& bucket : replica_->layout->buckets()) {
    if (late.contains(bucket.get())) bucket->sum_late(late[bucket.get()], post_);
  }
  const size_t known = buckets_.size();
  add_buckets(late[nullptr]);
  for (Bucket* bucket : std::span(buckets_).subspan(known)) {
    send(*bucket);
    bucket->wait();
  }
}

// A hook gets the whole gradient, so a sharded one is gathered for it. If a hook throws, the
// reduction still has to end, so the error is returned.
std::exception_ptr Reducer::run_hooks(const Summary& summary) {
  const auto hooked =
      replica_->select([&](const Parameter& each) { return summary.has(each, Summary::kHooked); });
  if (hooked.empty()) return nullptr;
  std::exception_ptr error;
  for (const Parameter* parameter : hooked) {
    const TensorShard own =
        replica_->layout->shard_of_state(*parameter, parameter->bucket->own_gradient(*parameter));
    const at::Tensor sum = assemble(replica_->group, own, at::isComplexType(parameter->dtype));
    try {
      const at::Tensor result = run_gradient_hooks(parameter->tensor, sum / left_to_divide_);
      own.copy_from(result.to_dense() * left_to_divide_);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  }
  // A hook may have removed a NaN, or made one.
  std::vector<at::Tensor> results;
  for (const Parameter& each : replica_->parameters) {
    if (summary.has(each, Summary::kUsed)) results.push_back(each.bucket->own_gradient(each));
  }
  non_finite_->inspect_instead(results);
  return error;
}

void Reducer::reconcile_buffers(const Summary& summary, const Totals& totals) {
  Buffers& buffers = replica_->buffers;
  if (const std::optional<bool> broadcasts = replica_->options.broadcast_buffers; !broadcasts) {
    buffers.broadcast_and_check(totals.first_rank, summary.has_same_buffers, totals.is_idle,
                                replica_->late_checks);
  } else if (*broadcasts) {
    buffers.broadcast(totals.first_rank, summary.has_same_buffers);
  }
  buffers.undo_non_finite(non_finite_->found_inf());
}

Totals Reducer::finish(Site site, const std::optional<Totals>& given) {
  Replica& replica = *replica_;
  if (site.line == 0) site = replica.site;
  replica.layout->end_backward(/*has_thrown=*/false);
  send_first(order_.size());
  Summary summary = exchange_summaries(site);
  for (const auto& bucket : replica.layout->buckets()) bucket->wait();
  sum_late_gradients(summary);
  if (summary.has_loss) {
    at::Tensor& sum = summary.totals.loss_sum;
    sum = sum.defined() ? sum.clone()
                        : at::zeros({}, at::dtype(at::kDouble).device(replica.group.device()));
    replica.communicator().run({Collective::Kind::all_reduce, sum, sum},
                               {.label = "the loss of backward_mean"});
  }

  const Totals totals = given.value_or(summary.totals);
  left_to_divide_ = replica.layout->divide(totals.divisor());
  if (totals.count == 0) summary.flags.assign(summary.flags.size(), 0);
  const std::exception_ptr error_in_hook = run_hooks(summary);
  for (const Parameter& parameter : replica.parameters)
    parameter.gradient->publish(summary.has(parameter, Summary::kUsed), left_to_divide_);
  if (totals.count == 0) drop_gradients();
  for (Bucket* bucket : buckets_) bucket->has_left = false;
  replica.weight_casts.clear();
  sent_ = 0;
  in_backward_ = false;
  close_accumulation();

  non_finite_->conclude(site);
  reconcile_buffers(summary, totals);
  for (size_t index = 0; index < summary.notes.size(); ++index)
    replica.observers[index]->on_reduction(summary.notes[index], site);
  if (error_in_hook) std::rethrow_exception(error_in_hook);
  for (const Parameter& parameter : replica.parameters) {
    if (summary.has(parameter, Summary::kUsed)) run_post_accumulate_hook(parameter.tensor);
  }
  return totals;
}

Reduction Reducer::reduction(const std::vector<Parameter*>& parameters) const {
  if (divisor_ || std::ranges::any_of(parameters, &Gradient::is_pending, &Parameter::gradient)) {
    throw std::invalid_argument(
        "step() came before the gradients were reduced. Run the last backward outside no_sync.");
  }
  Reduction result{std::vector<at::Tensor>(replica_->parameters.size()), left_to_divide_};
  bool has_sum = false;
  bool was_edited = false;
  bool has_earlier_nan = false;
  for (const Parameter* parameter : parameters) {
    const ReducedGradient gradient = parameter->gradient->reduced();
    result.gradients[parameter->index] = gradient.flat;
    has_sum |= gradient.is_sum;
    was_edited |= gradient.was_edited;
    has_earlier_nan |= gradient.has_earlier_nan;
  }
  // The verdict is about the gradients as they were reduced. It says nothing of a NaN from an
  // earlier backward, and it no longer holds if the user has removed the NaN.
  const auto read_values = [&] {
    return any_non_finite(result.gradients, replica_->group.device());
  };
  result.found_inf = has_sum ? non_finite_->found_inf() : at::zeros_like(non_finite_->found_inf());
  if (has_sum && earlier_found_inf_.defined()) {
    result.found_inf = at::maximum(result.found_inf, earlier_found_inf_);
  } else if (has_earlier_nan) {
    result.found_inf = read_values();
  } else if (was_edited && !non_finite_->known_to_be_finite()) {
    result.found_inf = result.found_inf * read_values();
  }
  return result;
}

void Reducer::drop_gradients() {
  for (const auto& bucket : replica_->layout->buckets()) bucket->drop_gradients();
  non_finite_->forget();
}

void Reducer::after_step() {
  for (Gradient& gradient : gradients()) gradient.step();
  drop_gradients();
}

void Reducer::zero_grad(bool set_to_none, const std::function<void()>& of_frontend) {
  for (Gradient& gradient : gradients()) gradient.zero(set_to_none);
  drop_gradients();
  close_accumulation();
  of_frontend();
  for (Gradient& gradient : gradients()) gradient.hide_zeros();
}

}  // namespace lockstep::detail
