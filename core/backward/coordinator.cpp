#include "coordinator.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/errors.h>
#include <lockstep/comm/process_exit.h>
#include <lockstep/core/autograd/engine.h>

namespace lockstep::detail {
namespace {

// Makes `to` the current stream, behind all the work that `from` has been given.
void hand_over(c10::Stream from, c10::Stream to) {
  c10::Event done(from.device_type());
  done.record(from);
  done.block(to);
  c10::impl::VirtualGuardImpl(to.device_type()).exchangeStream(to);
}

}  // namespace

BackwardCoordinator::BackwardCoordinator(ProcessGroup group)
    : shares(group.rank()), group_(std::move(group)), backward_hook_(hook_backward(*this)) {}

std::shared_ptr<BackwardCoordinator> BackwardCoordinator::of(const ProcessGroup& group) {
  std::weak_ptr<void>& attachment = group.communicator().attachment;
  auto coordinator = std::static_pointer_cast<BackwardCoordinator>(attachment.lock());
  if (!coordinator) attachment = coordinator = std::make_shared<BackwardCoordinator>(group);
  return coordinator;
}

Scope BackwardCoordinator::attach(const std::shared_ptr<Reducer>& reducer) {
  install_engine();
  Replica& replica = reducer->replica();
  std::vector<Scope> hooks;
  for (Parameter& each : replica.parameters)
    hooks.push_back(hook_parameter(each.tensor, each, *this));
  hooks.push_back(replica.layout->attach(*this));
  replica.start();
  const std::scoped_lock lock(mutex_);
  reducers_.push_back(reducer.get());
  return defer([self = shared_from_this(), reducer, hooks = std::move(hooks)]() mutable {
    self->detach(*reducer);
    hooks.clear();
  });
}

// A destructor cannot throw, so what the observers find is printed, and fails the job's exit
// status.
void BackwardCoordinator::detach(Reducer& reducer) noexcept {
  try {
    const PlainOperators plain;
    for (const Parameter& parameter : reducer.replica().parameters) parameter.gradient->detach();
    if (std::uncaught_exceptions() == 0 && !group_.communicator().over() &&
        !reducer.in_backward()) {
      reducer.replica().layout->check_writes();
      reducer.replica().late_checks.send(/*waits=*/true);
      for (const auto& observer : reducer.replica().observers) observer->on_detach();
    }
  } catch (const std::exception& error) {
    report(error);
    note_unthrown_failure();
  }
  if (pass_ && (pass_->primary == &reducer || pass_->caller == &reducer))
    pass_->primary = pass_->caller = nullptr;
  std::erase_if(callers_, [&](const auto& entry) {
    return entry.first == &reducer || entry.second == &reducer;
  });
  const std::scoped_lock lock(mutex_);
  std::erase(reducers_, &reducer);
}

Reducer& BackwardCoordinator::reducer_of(const Replica& replica) const {
  return **std::ranges::find(reducers_, &replica, [](Reducer* each) { return &each->replica(); });
}

std::vector<Reducer*> BackwardCoordinator::reducers_of(
    const std::vector<Hooked>& parameters) const {
  std::vector<Reducer*> found = reducers_;
  std::erase_if(found, [&](Reducer* reducer) {
    return std::ranges::none_of(parameters, [&](const Hooked& each) {
      return &each.parameter->replica == &reducer->replica();
    });
  });
  return found;
}

bool BackwardCoordinator::syncs_batch_norm() {
  const std::scoped_lock lock(mutex_);
  const auto syncs = [](const Reducer* each) { return each->replica().options.sync_batch_norm; };
  return !reducers_.empty() && std::ranges::all_of(reducers_, syncs);
}

Scope BackwardCoordinator::expect_collectives() {
  ++expected_collectives_;
  return defer([self = weak_from_this()] {
    if (const auto coordinator = self.lock()) --coordinator->expected_collectives_;
  });
}

Totals BackwardCoordinator::backward(Reducer& caller, const at::Tensor& loss, double weight,
                                     Totals added, bool retain_graph, Site site) {
  notice_failure();
  if (pass_ || current_backward() >= 0)
    throw std::invalid_argument("ddp.backward was called from inside another backward.");
  // A backward without a loss can finish an interrupted accumulation of either form.
  const bool finishes = !loss.defined() && caller.interrupted();
  const Divisor divisor = finishes ? *caller.open_accumulation() : Divisor::count;
  const double count = added.count;
  {
    const PlainOperators plain;
    caller.begin(divisor, std::move(added));
  }
  pass_ = Pass{divisor, site, caller.syncs() ? &caller : nullptr, &caller, weight};
  try {
    if (caller.syncs() && divisor == Divisor::count)
      announce_count(caller.totals().count + count, site);
    // The engine applies the weight, and Python may have replaced it since.
    install_engine();
    const Scope runs_here = hook_backward(*this);
    if (loss.defined() && loss.requires_grad()) loss.backward({}, retain_graph);
    return end_pass();
  } catch (...) {
    on_failure({});
    throw;
  }
}

void BackwardCoordinator::reach(Replica& replica) {
  notice_failure();
  if (!pass_) {
    const double weight = Shares::require(plain_weight_);
    const auto callback =
        std::make_shared<std::function<void()>>([self = shared_from_this()] { self->end_pass(); });
    at_end_of_backward([callback] { (*callback)(); });
    pass_ = Pass{.weight = weight, .callback = callback};
  }
  Reducer& reducer = reducer_of(replica);
  if (reducer.in_backward()) return;
  const PlainOperators plain;
  reducer.begin(pass_->divisor, {pass_->caller == nullptr ? pass_->weight : 0});
  if (pass_->caller == nullptr && pass_->primary == nullptr && reducer.syncs()) {
    pass_->primary = agree_on_primary(reducer);
    reach(pass_->primary->replica());
  }
}

// The ranks may reach different models first, so all take rank 0's.
Reducer* BackwardCoordinator::agree_on_primary(Reducer& proposed) {
  if (reducers_.size() == 1) return &proposed;
  auto index = std::ranges::find(reducers_, &proposed) - reducers_.begin();
  const Call call{.operation = "the start of loss.backward"};
  wire::unpack(group_.communicator().gather(call, wire::pack(index))[0], index);
  return reducers_.at(index);
}

Scope BackwardCoordinator::on_bucket_stream() {
  if (group_.device().is_cpu() || !pass_) return nullptr;
  const c10::Stream current = current_stream(group_.device());
  const c10::Stream common = pass_->bucket_stream.value_or(current);
  pass_->bucket_stream = common;
  if (common == current) return nullptr;
  hand_over(current, common);
  return defer([=] { hand_over(common, current); });
}

void BackwardCoordinator::before_accumulate(Parameter& parameter) {
  reach(parameter.replica);
  parameter.gradient->before_accumulate();
}

void BackwardCoordinator::after_accumulate(Parameter& parameter) {
  reach(parameter.replica);
  const PlainOperators plain;
  const Scope stream = on_bucket_stream();
  // The gradient may be freed while the buckets' stream still has to read it.
  const at::Tensor& gradient = parameter.tensor.grad();
  if (pass_->bucket_stream && gradient.defined() && gradient.has_storage())
    gradient.record_stream(*pass_->bucket_stream);
  Reducer& reducer = reducer_of(parameter.replica);
  reducer.after_accumulate(parameter);
  if (pass_->primary == &reducer && expected_collectives_ == 0) reducer.send_first(reducer.ready());
}

void BackwardCoordinator::run(const Collective& collective, std::string_view label) {
  notice_failure();
  const PlainOperators plain;
  Reducer* const primary = pass_ ? pass_->primary : nullptr;
  size_t ready = primary != nullptr ? primary->ready() : 0;
  const auto notes = std::make_shared<std::vector<std::string>>();
  group_.communicator().post(collective, {.label = label, .note = wire::pack(ready)}, notes).wait();
  for (const std::string& note : *notes)
    ready = std::min(ready, std::get<0>(wire::read<size_t>(note)));
  const Scope stream = on_bucket_stream();
  if (primary != nullptr) primary->send_first(ready);
}

// Returns the other models that this accumulation has reached on any rank, in one order on all.
std::vector<Reducer*> BackwardCoordinator::agree_on_others(const Reducer& primary) {
  if (reducers_.size() == 1) return {};
  std::string own;
  for (Reducer* each : reducers_) {
    const bool was_reached = callers_.contains(each) && callers_[each] == &primary;
    own += static_cast<char>(each != &primary && each->syncs() &&
                             (was_reached || each->in_backward()));
  }
  const auto all = group_.communicator().gather(
      {.operation = "the roll call of models", .dtype = "models", .elements = std::ssize(own)},
      own);
  std::vector<Reducer*> others;
  for (size_t index = 0; index < own.size(); ++index) {
    if (std::ranges::any_of(all, [&](auto& theirs) { return theirs[index] != 0; }))
      others.push_back(reducers_[index]);
  }
  return others;
}

Totals BackwardCoordinator::end_pass() {
  const PlainOperators plain;
  const Pass pass = pass_.value();
  shares.consume();
  const auto tell_observers = [&](const Reducer& reducer, bool is_synchronized) {
    for (const auto& observer : reducer.replica().observers) observer->on_backward(is_synchronized);
  };
  const auto finish = [&](Reducer& reducer, const std::optional<Totals>& given) {
    callers_.erase(&reducer);
    if (expects_overflows) reducer.non_finite().allow(NonFiniteCheck::Policy::expect);
    if (!reducer.in_backward()) reducer.begin(pass.divisor);
    tell_observers(reducer, true);
    return reducer.finish(pass.site, given);
  };
  std::optional<Totals> totals;
  if (pass.primary != nullptr) {
    announcement_.reset();
    totals = finish(*pass.primary, {});
    for (Reducer* other : agree_on_others(*pass.primary)) finish(*other, totals);
  }
  for (Reducer* reducer : reducers_) {
    if (!reducer->in_backward()) continue;
    reducer->pause();
    tell_observers(*reducer, false);
    if (pass.caller != nullptr) callers_[reducer] = pass.caller;
  }
  pass_.reset();
  return totals.value_or(pass.caller != nullptr ? pass.caller->totals() : Totals());
}

}  // namespace lockstep::detail
