#include "coordinator.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/engine.h>

namespace lockstep::detail {
namespace {

// Makes `to` the current stream, behind all the work that `from` has been given.
void hand_over(c10::Stream from, c10::Stream to) {
  c10::Event done(from.device_type());
  done.record(from);
  done.block(to);
  c10::impl::VirtualGuardImpl(to.device_type()).exchangeStream(to);
}

std::vector<Replica*> replicas_of(const std::vector<ParameterState*>& parameters) {
  std::vector<Replica*> replicas;
  for (ParameterState* parameter : parameters) {
    if (std::ranges::count(replicas, &parameter->replica) == 0) {
      replicas.push_back(&parameter->replica);
    }
  }
  return replicas;
}

}  // namespace

BackwardCoordinator::BackwardCoordinator(ProcessGroup group)
    : group_(std::move(group)), backward_hook_(hook_backward(*this)) {}

std::shared_ptr<BackwardCoordinator> BackwardCoordinator::of(const ProcessGroup& group) {
  std::weak_ptr<void>& attachment = group.communicator().attachment;
  auto coordinator = std::static_pointer_cast<BackwardCoordinator>(attachment.lock());
  if (!coordinator) attachment = coordinator = std::make_shared<BackwardCoordinator>(group);
  return coordinator;
}

Scope BackwardCoordinator::attach(const std::shared_ptr<Replica>& replica) {
  install_engine();
  std::vector<Scope> hooks;
  for (ParameterState& parameter : replica->parameters()) {
    hooks.push_back(hook_parameter(parameter, *this));
  }
  hooks.push_back(replica->layout().attach(*this));
  replica->start();
  const std::scoped_lock lock(mutex_);
  replicas_.push_back(replica.get());
  return {nullptr, [self = shared_from_this(), replica, hooks = std::move(hooks)](void*) mutable {
            self->detach(*replica);
            hooks.clear();
          }};
}

void BackwardCoordinator::detach(Replica& replica) {
  replica.detach();
  if (pass_ && (pass_->leader == &replica || pass_->caller == &replica)) {
    pass_->leader = pass_->caller = nullptr;
  }
  std::erase_if(followers_, [&](const auto& entry) {
    return entry.first == &replica || entry.second == &replica;
  });
  const std::scoped_lock lock(mutex_);
  std::erase(replicas_, &replica);
}

Scope BackwardCoordinator::expect_collectives() {
  Scope token = expects_collectives_.lock();
  if (!token) expects_collectives_ = token = std::make_shared<bool>();
  return token;
}

Terms BackwardCoordinator::exact_backward(Replica& leader, const at::Tensor& loss_sum, Terms terms,
                                          bool retain_graph, Site site) {
  recover();
  if (pass_) throw std::invalid_argument("ddp.backward was called from inside another backward.");
  const auto alive = std::make_shared<bool>();
  {
    const PlainOperators plain;
    for (Replica* replica : replicas_) replica->reducer().notice_stock_step();
    leader.reducer().begin(Form::exact, std::move(terms));
  }
  pass_ = Pass{.form = Form::exact,
               .site = site,
               .leader = leader.reducer().syncs() ? &leader : nullptr,
               .caller = &leader,
               .alive = alive};
  try {
    if (loss_sum.defined() && loss_sum.requires_grad()) loss_sum.backward({}, retain_graph);
  } catch (...) {
    if (pass_) abandon({});
    throw;
  }
  return close();
}

void BackwardCoordinator::reach(Replica& replica) {
  our_backward_ = current_backward();
  recover();
  if (!pass_) {
    const auto alive = std::make_shared<bool>();
    at_end_of_backward([self = shared_from_this(), alive] {
      self->failed_in_close_ = true;
      self->close();
      self->failed_in_close_ = false;
    });
    pass_ = Pass{.alive = alive};
    failed_in_close_ = false;
  }
  if (replica.reducer().in_backward()) return;
  const PlainOperators plain;
  replica.reducer().begin(pass_->form);
  if (pass_->form == Form::mean && pass_->leader == nullptr && replica.reducer().syncs()) {
    pass_->leader = agree_on_leader(replica);
    reach(*pass_->leader);
  }
}

Replica* BackwardCoordinator::agree_on_leader(Replica& proposed) {
  if (replicas_.size() == 1) return &proposed;
  auto index = std::ranges::find(replicas_, &proposed) - replicas_.begin();
  const Call call{.operation = "the start of loss.backward"};
  wire::unpack(group_.communicator().gather(call, wire::pack(index))[0], index);
  return replicas_.at(index);
}

// The models that any rank wants, in the order in which they were attached.
std::vector<Replica*> BackwardCoordinator::agree_on_models(const Call& call,
                                                           const std::vector<Replica*>& wanted) {
  std::string own;
  for (Replica* replica : replicas_) own += static_cast<char>(std::ranges::count(wanted, replica));
  Call counted = call;
  counted.dtype = "models";
  counted.elements = std::ssize(replicas_);
  const std::vector<std::string> all = group_.communicator().gather(counted, own);
  std::vector<Replica*> agreed;
  for (size_t index = 0; index < replicas_.size(); ++index) {
    const auto wants = [&](const std::string& theirs) { return theirs[index] != 0; };
    if (std::ranges::any_of(all, wants)) agreed.push_back(replicas_[index]);
  }
  return agreed;
}

Scope BackwardCoordinator::on_bucket_stream() {
  const c10::Device device = group_.device();
  if (device.is_cpu() || !pass_) return nullptr;
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const c10::Stream common = pass_->bucket_stream.value_or(current);
  pass_->bucket_stream = common;
  if (common == current) return nullptr;
  hand_over(current, common);
  return {nullptr, [=](void*) { hand_over(common, current); }};
}

void BackwardCoordinator::before_accumulate(ParameterState& parameter) {
  reach(parameter.replica);
  parameter.replica.reducer().gradient(parameter).before_accumulate();
}

void BackwardCoordinator::after_accumulate(ParameterState& parameter) {
  reach(parameter.replica);
  const PlainOperators plain;
  const Scope stream = on_bucket_stream();
  // The gradient may be freed while the buckets' stream still has to read it.
  const at::Tensor& gradient = parameter.tensor.grad();
  if (pass_ && pass_->bucket_stream && gradient.defined() && gradient.has_storage()) {
    gradient.record_stream(*pass_->bucket_stream);
  }
  Reducer& reducer = parameter.replica.reducer();
  reducer.after_accumulate(parameter);
  if (pass_ && pass_->leader == &parameter.replica && expects_collectives_.expired()) {
    reducer.send_first(reducer.ready());
  }
}

void BackwardCoordinator::all_reduce(const at::Tensor& tensor, std::string_view label) {
  recover();
  const PlainOperators plain;
  Replica* const leader = pass_ ? pass_->leader : nullptr;
  size_t ready = leader != nullptr ? leader->reducer().ready() : 0;
  const auto notes = std::make_shared<std::vector<std::string>>();
  group_.communicator()
      .post({Collective::Kind::all_reduce, tensor, tensor},
            {.label = label, .note = wire::pack(ready)}, notes)
      .wait();
  for (const std::string& note : *notes) {
    size_t theirs = 0;
    wire::unpack(note, theirs);
    ready = std::min(ready, theirs);
  }
  const Scope stream = on_bucket_stream();
  if (leader != nullptr) leader->reducer().send_first(ready);
}

Terms BackwardCoordinator::close() {
  const PlainOperators plain;
  try {
    return end_pass(std::exchange(pass_, {}).value());
  } catch (...) {
    for (Replica* replica : replicas_) {
      if (replica->reducer().in_backward() && !group_.communicator().over()) {
        replica->reducer().abandon();
      }
    }
    throw;
  }
}

Terms BackwardCoordinator::end_pass(const Pass& pass) {
  std::optional<Totals> totals;
  if (pass.leader != nullptr) {
    std::vector<Replica*> others;
    for (Replica* replica : replicas_) {
      if (expects_overflows_) replica->non_finite().allow(NonFiniteCheck::Policy::expect);
      const bool follows = followers_.contains(replica) && followers_[replica] == pass.leader;
      const Reducer& reducer = replica->reducer();
      if (reducer.syncs() && (follows || reducer.in_backward())) others.push_back(replica);
    }
    totals = pass.leader->finish_reduction(pass.site, {});
    if (replicas_.size() > 1) {
      others = agree_on_models({.operation = "the roll call of models"}, others);
    }
    for (Replica* replica : others) {
      followers_.erase(replica);
      if (replica == pass.leader) continue;
      if (!replica->reducer().in_backward()) replica->reducer().begin(pass.form);
      replica->finish_reduction(pass.site, totals);
    }
  }
  for (Replica* replica : replicas_) {
    if (!replica->reducer().in_backward()) continue;
    replica->reducer().pause();
    replica->drift().note_local_gradients();
    if (pass.form == Form::exact) followers_[replica] = pass.caller;
  }
  warnings_.after_backward(pass.form == Form::mean);
  if (totals) return {totals->count, totals->loss_sum};
  return pass.caller != nullptr ? pass.caller->reducer().terms() : Terms();
}

void BackwardCoordinator::on_failure(const std::vector<ParameterState*>& parameters) {
  if (!std::exchange(failed_in_close_, false)) abandon(replicas_of(parameters));
}

// A user who catches the error may go on with another backward, with `zero_grad`, or with a step. A
// stock optimizer's step would apply each rank's own gradients, so they are made equal first. That
// takes all ranks, and is left out if backward has thrown on only some of them.
void BackwardCoordinator::abandon(std::vector<Replica*> in_graph) {
  const PlainOperators plain;
  const std::optional<Pass> pass = std::exchange(pass_, {});
  if (group_.communicator().over()) return;
  for (Replica* replica : replicas_) {
    if (replica->reducer().in_backward()) in_graph.push_back(replica);
  }
  std::vector<Replica*> to_equalize;
  for (Replica* replica : in_graph) {
    Reducer& reducer = replica->reducer();
    if (reducer.in_backward() && pass && pass->form == Form::exact) {
      followers_[replica] = pass->caller;
    }
    if (reducer.open_form()) reducer.abandon();
    if (reducer.interrupted() && replica->layout().shows_reduced_gradients()) {
      to_equalize.push_back(replica);
    }
  }
  if (to_equalize.empty()) return;
  to_equalize =
      agree_on_models({.operation = "the end of a failed backward", .optional = true}, to_equalize);
  // The model whose `ddp.backward` it was has the count, so it goes first.
  std::ranges::stable_partition(to_equalize,
                                [&](Replica* replica) { return pass && pass->caller == replica; });
  std::optional<Totals> totals;
  for (Replica* replica : to_equalize) totals = replica->equalize(totals);
}

// Python's own `backward()` goes past lockstep's engine, so its failure shows only here.
void BackwardCoordinator::recover() {
  if (!pass_ || !pass_->alive.expired()) return;
  const PlainOperators plain;
  pass_.reset();
  for (Replica* replica : replicas_) {
    if (replica->reducer().in_backward()) replica->reducer().abandon();
  }
}

void BackwardCoordinator::settle(Replica& replica) {
  recover();
  if (replica.reducer().in_backward()) return;
  replica.reducer().notice_edits();
  const std::optional<Form> form = replica.reducer().open_form();
  if (!form || !replica.reducer().interrupted()) return;
  Replica* const caller = followers_.contains(&replica) ? followers_[&replica] : &replica;
  caller->reducer().begin(*form);
  pass_ = Pass{.form = *form, .leader = caller, .caller = caller};
  close();
}

void BackwardCoordinator::on_grad_call(const std::vector<ParameterState*>& parameters) {
  for (Replica* replica : replicas_of(parameters)) replica->drift().note_grad_call();
}

// The check may throw, which this callback may not, so it waits for the end of backward.
void BackwardCoordinator::on_foreign_leaf(const at::Tensor& leaf) {
  at_end_of_backward([weak = weak_from_this(), leaf, backward = current_backward()] {
    const auto self = weak.lock();
    if (!self) return;
    const std::scoped_lock lock(self->mutex_);
    self->foreign_leaves_.check(leaf, self->replicas_,
                                self->our_backward_ == backward && self->group_.rank() == 0);
  });
}

}  // namespace lockstep::detail
