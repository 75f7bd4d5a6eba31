#include "passes.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd.h>

namespace lockstep::detail {
namespace {

bool contains(const std::vector<Reducer*>& reducers, const Reducer* reducer) {
  return std::ranges::find(reducers, reducer) != reducers.end();
}

// Makes `to` the current stream, behind all the work that `from` has been given.
void hand_over(c10::Stream from, c10::Stream to) {
  c10::Event done(from.device_type());
  done.record(from);
  done.block(to);
  c10::impl::VirtualGuardImpl(to.device_type()).exchangeStream(to);
}

}  // namespace

Passes::Passes(ProcessGroup group)
    : group_(std::move(group)),
      observer_(observe_foreign_leaves([this](const at::Tensor& leaf) { on_foreign_leaf(leaf); })) {
}

std::shared_ptr<Passes> Passes::of(const ProcessGroup& group) {
  std::weak_ptr<void>& attachment = group.communicator().attachment;
  auto passes = std::static_pointer_cast<Passes>(attachment.lock());
  if (!passes) attachment = passes = std::make_shared<Passes>(group);
  return passes;
}

Scope Passes::attach(const std::shared_ptr<Reducer>& reducer) {
  Scope hooks = reducer->hook([this](Slot& slot) { on_gradient(slot); });
  const std::scoped_lock lock(mutex_);
  reducers_.push_back(reducer.get());
  return {nullptr, [self = shared_from_this(), reducer, hooks = std::move(hooks)](void*) mutable {
            reducer->health().review_last();
            hooks.reset();
            self->pass_.reset();
            std::erase_if(self->followers_, [&](const auto& entry) {
              return entry.first == reducer.get() || entry.second == reducer.get();
            });
            const std::scoped_lock lock(self->mutex_);
            std::erase(self->reducers_, reducer.get());
          }};
}

// The last backward threw. If it did so on every rank at the same point, they can go on.
void Passes::recover() {
  if (!pass_ || !pass_->alive.expired()) return;
  const Pass abandoned = *std::exchange(pass_, {});
  for (Reducer* reducer : abandoned.reached) reducer->discard();
}

int64_t Passes::exact_backward(Reducer& leader, const at::Tensor& loss_sum, int64_t count,
                               Site site) {
  recover();
  if (pass_) throw std::invalid_argument("ddp.backward was called from inside another backward.");
  const auto alive = std::make_shared<bool>();
  for (Reducer* reducer : reducers_) reducer->set_aside();
  leader.begin(Form::exact, count, nullptr);
  pass_ = Pass{.form = Form::exact,
               .site = site,
               .leader = leader.syncs() ? &leader : nullptr,
               .caller = &leader,
               .reached = {&leader},
               .alive = alive};
  if (loss_sum.defined() && loss_sum.requires_grad()) loss_sum.backward();
  return close();
}

void Passes::reach(Reducer& reducer, const Slot* first) {
  our_backward_ = current_backward();
  recover();
  if (!pass_) {
    const auto alive = std::make_shared<bool>();
    at_end_of_backward([self = shared_from_this(), alive] { self->close(); });
    pass_ = Pass{.alive = alive};
  }
  if (contains(pass_->reached, &reducer)) return;
  reducer.begin(pass_->form, 0, first);
  pass_->reached.push_back(&reducer);
  if (pass_->form == Form::mean && pass_->leader == nullptr && reducer.syncs()) {
    pass_->leader = agree_on_leader(reducer);
    if (pass_->leader != &reducer) reach(*pass_->leader);
  }
}

Reducer* Passes::agree_on_leader(Reducer& proposed) {
  if (reducers_.size() == 1) return &proposed;
  auto index = std::ranges::find(reducers_, &proposed) - reducers_.begin();
  const Call call{.operation = "the start of loss.backward"};
  wire::unpack(group_.communicator().gather(call, wire::pack(index))[0], index);
  return reducers_.at(index);
}

Scope Passes::on_bucket_stream() {
  const c10::Device device = group_.device();
  if (device.is_cpu() || !pass_) return nullptr;
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const c10::Stream common = pass_->bucket_stream.value_or(current);
  pass_->bucket_stream = common;
  if (common == current) return nullptr;
  hand_over(current, common);
  return {nullptr, [=](void*) { hand_over(common, current); }};
}

void Passes::on_gradient(Slot& slot) {
  const at::NoGradGuard no_grad;
  Reducer& reducer = slot.reducer;
  reach(reducer, &slot);
  const Scope stream = on_bucket_stream();
  // `deposit` may free the gradient while the buckets' stream still has to read it.
  const at::Tensor& gradient = slot.parameter.grad();
  if (pass_ && pass_->bucket_stream && gradient.defined() && gradient.has_storage()) {
    gradient.record_stream(*pass_->bucket_stream);
  }
  reducer.deposit(slot);
  if (pass_ && pass_->leader == &reducer && !holding_) reducer.send_first(reducer.ready());
}

void Passes::all_reduce(const at::Tensor& tensor, std::string_view label) {
  recover();
  Reducer* const leader = pass_ ? pass_->leader : nullptr;
  size_t ready = leader != nullptr ? leader->ready() : 0;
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
  if (pass_) pass_->made_collectives = true;
  const Scope stream = on_bucket_stream();
  if (leader != nullptr) leader->send_first(ready);
}

int64_t Passes::close() {
  const at::NoGradGuard no_grad;
  const Pass pass = std::exchange(pass_, {}).value();
  holding_ = pass.made_collectives;
  std::optional<Totals> totals;
  std::vector<Reducer*> finished;
  if (pass.leader != nullptr) {
    for (Reducer* reducer : reducers_) {
      if (scaled_) reducer->health().allow(Health::Policy::expect);
    }
    totals = pass.leader->finish(pass.site, {});
    std::string wanted;
    for (Reducer* reducer : reducers_) {
      const bool follows = followers_.contains(reducer) && followers_[reducer] == pass.leader;
      wanted += static_cast<char>(reducer->syncs() && (follows || contains(pass.reached, reducer)));
    }
    const auto roll = reducers_.size() == 1
                          ? std::vector{wanted}
                          : group_.communicator().gather({.operation = "the roll call of models",
                                                          .dtype = "models",
                                                          .elements = std::ssize(reducers_)},
                                                         wanted);
    for (size_t index = 0; index < reducers_.size(); ++index) {
      Reducer* const reducer = reducers_[index];
      if (std::ranges::none_of(roll, [&](auto& answer) { return answer[index] != 0; })) continue;
      finished.push_back(reducer);
      followers_.erase(reducer);
      if (reducer == pass.leader) continue;
      if (!contains(pass.reached, reducer)) reducer->begin(pass.form, 0, nullptr);
      reducer->finish(pass.site, totals);
    }
  }
  for (Reducer* reducer : reducers_) {
    if (pass.form == Form::exact) reducer->put_back();
    if (!contains(pass.reached, reducer) || contains(finished, reducer)) continue;
    reducer->pause();
    if (pass.form == Form::exact) followers_[reducer] = pass.caller;
  }
  if (totals) return totals->count;
  return pass.caller != nullptr ? pass.caller->count() : 0;
}

// A gradient for a tensor that no model has. That is fine for an input, but a replaced head or an
// unregistered weight would train differently on each rank. Observers cannot throw, so the check
// waits for the end of backward.
void Passes::on_foreign_leaf(const at::Tensor& leaf) {
  at_end_of_backward([weak = weak_from_this(), leaf, backward = current_backward()] {
    if (const auto self = weak.lock())
      self->check_foreign_leaf(leaf, self->our_backward_ == backward);
  });
}

void Passes::check_foreign_leaf(const at::Tensor& leaf, bool beside_ours) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(strangers_, [](const auto& stranger) { return stranger.expired(); });
  const bool seen_before = std::ranges::any_of(strangers_, [&](const auto& stranger) {
    return stranger._unsafe_get_target() == leaf.unsafeGetTensorImpl();
  });
  if (!seen_before) {
    for (Reducer* reducer : reducers_) reducer->replica().check_structure();
    strangers_.emplace_back(leaf.getIntrusivePtr());
  } else if (beside_ours && group_.rank() == 0 && !std::exchange(warned_of_stranger_, true)) {
    // An input is new at each step, so this one is being trained.
    print_lines(fmt::format(
        "warning: a trainable tensor of shape {} gets gradients step after step, but it is not "
        "registered in any attached model, so they are not reduced. If it is a weight, pass it to "
        "register_parameter, or its module to register_module.",
        leaf.sizes()));
  }
}

}  // namespace lockstep::detail
