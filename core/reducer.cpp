#include "reducer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd.h>
#include <lockstep/core/block_sharding.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/direct_linear.h>

namespace lockstep::detail {
namespace {

// What the ranks tell each other about each parameter.
constexpr char kUsed = 1;
constexpr char kLate = 2;

std::string describe(const DataParallelOptions& options) {
  return fmt::format("sharding {}, buckets of {} bytes, compression {} and a check every {}",
                     static_cast<int>(options.sharding), options.bucket_bytes,
                     options.compression ? c10::toString(*options.compression) : "none",
                     options.check_replicas_every);
}

void check_options(const DataParallelOptions& options) {
  if (options.bucket_bytes <= 0 || options.check_replicas_every <= 0) {
    throw std::invalid_argument("bucket_bytes and check_replicas_every must be positive.");
  }
  if (options.compression.value_or(at::kBFloat16) != at::kBFloat16) {
    throw std::invalid_argument("gradients can be compressed to kBFloat16 only.");
  }
}

at::Tensor dense(const at::Tensor& gradient) {
  return gradient.is_sparse() ? gradient.to_dense() : gradient.detach();
}

}  // namespace

struct Reducer::Closing {
  Totals totals;
  std::string flags;  // one a slot, for all ranks together
  bool edited = false;
};

Reducer::Reducer(ProcessGroup group, torch::nn::Module& model, DataParallelOptions options,
                 Site site)
    : group_(std::move(group)),
      communicator_(group_.communicator()),
      options_(std::move(options)),
      site_(site),
      replica_(communicator_, model, describe(options_), site),
      health_(communicator_) {
  const at::NoGradGuard no_grad;
  const nn::Weights weights = std::exchange(options_.weights, {});
  communicator_.together([&] {
    check_options(options_);
    std::set<const void*> seen;
    for (const auto& item : model.named_parameters()) {
      if (slot_of(item.value()) != nullptr) {
        throw std::invalid_argument(fmt::format(
            "parameter \"{}\" belongs to another DistributedDataParallel. End that one first, or "
            "attach one to a module that holds both models.",
            item.key()));
      }
      if (!seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
      slots_.emplace_back(*this, slots_.size(), item.key(), item.value());
    }
    if (!weights) audit_devices(group_, model);
  });
  if (options_.sharding == Sharding::full) {
    blocks_ = std::make_unique<BlockSharding>(*this, buckets_, weights, site);
  }
  communicator_.together([&] {
    const Scope slow = group_.slow_section();
    fill_replicated(model, slots_, weights, group_.device());
  });
  replica_.broadcast_buffers(0);
  std::vector<Slot*> trainable;
  for (Slot& slot : slots_) {
    if (slot.bucket == nullptr && slot.parameter.requires_grad()) trainable.push_back(&slot);
  }
  add_buckets(trainable);
  write_gradients_into_buckets(model);
}

Reducer::~Reducer() = default;

Scope Reducer::hook(const std::function<void(Slot&)>& on_gradient) {
  const auto hooks = std::make_shared<std::vector<Scope>>();
  for (Slot& slot : slots_) {
    hooks->push_back(
        hook_gradient(slot.parameter, slot, [on_gradient, &slot] { on_gradient(slot); }));
  }
  if (blocks_) hooks->push_back(blocks_->wrap());
  replica_.broadcast_parameters();
  return hooks;
}

void Reducer::add_buckets(const std::vector<Slot*>& slots) {
  const Sharding sharding = std::min(options_.sharding, Sharding::optimizer);
  for (auto& members : plan_buckets(slots, options_.bucket_bytes)) {
    // Backward runs roughly against the order in which parameters were registered.
    order_.insert(order_.begin(), static_cast<uint32_t>(buckets_.size()));
    buckets_.emplace_back(communicator_, std::move(members), sharding);
  }
}

Scope Reducer::no_sync() {
  ++no_sync_depth_;
  return {nullptr, [this](void*) { --no_sync_depth_; }};
}

void Reducer::check_unchanged(const Slot& slot) const {
  const at::Tensor& now = slot.parameter;
  if (now.scalar_type() == slot.dtype && now.sizes() == at::IntArrayRef(slot.sizes) &&
      now.device() == group_.device()) {
    return;
  }
  throw std::invalid_argument(
      fmt::format("parameter \"{}\" was {} {} on {} when DistributedDataParallel was attached, and "
                  "is now {} {} "
                  "on {}. Cast, move and load the model first, or attach a new one.",
                  slot.name, c10::toString(slot.dtype), slot.sizes, group_.device().str(),
                  c10::toString(now.scalar_type()), now.sizes(), now.device().str()));
}

// A zero_grad between two local backwards throws the accumulation away, with its count.
void Reducer::notice_zero_grad(const Slot* except) {
  if (!form_ || options_.sharding != Sharding::none) return;
  bool dropped = false;
  bool remains = false;
  for (Slot& slot : slots_) {
    if (!slot.local || &slot == except) continue;
    const at::Tensor& gradient = slot.parameter.grad();
    slot.local = gradient.defined() &&
                 (gradient._version() == slot.version || dense(gradient).any().item<bool>());
    if (!slot.local) slot.kept.reset();
    (slot.local ? remains : dropped) = true;
  }
  if (dropped && !remains) {
    form_.reset();
    count_ = 0;
  }
}

void Reducer::set_aside() {
  notice_zero_grad(nullptr);
  for (Slot& slot : slots_) {
    if (!slot.local) slot.kept = std::exchange(slot.parameter.mutable_grad(), {});
  }
}

void Reducer::put_back() {
  for (Slot& slot : slots_) {
    if (!slot.local && slot.kept.defined()) {
      slot.parameter.mutable_grad() = std::exchange(slot.kept, {});
    }
  }
}

void Reducer::begin(Form form, int64_t count, const Slot* first) {
  if (form == Form::mean && form_ == Form::exact) notice_zero_grad(first);
  if (form_.value_or(form) != form) {
    throw std::invalid_argument(
        "loss.backward() and ddp.backward(loss_sum, count) were mixed within one accumulation. Use "
        "the same form inside no_sync and after it.");
  }
  for (Bucket& bucket : buckets_) bucket.awaited = 0;
  for (Slot& slot : slots_) {
    check_unchanged(slot);
    if (slot.reduced && options_.sharding != Sharding::none) {
      throw std::invalid_argument(fmt::format(
          "the sharded gradient of \"{}\" has not been used. With sharding, call step() or "
          "zero_grad() on a lockstep::AdamW or SGD after each synchronised backward, and "
          "accumulate under no_sync.",
          slot.name));
    }
    slot.arrived = !slot.parameter.requires_grad();
    if (!slot.arrived && slot.bucket != nullptr) ++slot.bucket->awaited;
  }
  filled_.clear();
  form_ = form;
  count_ += count;
}

void Reducer::deposit(Slot& slot) {
  Bucket* const bucket = slot.bucket;
  if (!std::exchange(slot.arrived, true) && bucket != nullptr && --bucket->awaited == 0) {
    filled_.push_back(bucket);
  }
  at::Tensor& gradient = slot.parameter.mutable_grad();
  if (!gradient.defined()) return;
  const bool sharded = options_.sharding != Sharding::none;

  if (bucket != nullptr && bucket->sharding == Sharding::full) {
    if (!bucket->gradients.defined()) {
      bucket->gradients = bucket->own_weights.new_zeros({bucket->elements});
    }
    slot.view(bucket->gradients).add_(std::exchange(gradient, {}).detach());
  } else if (bucket == nullptr && !sharded) {
    // It was frozen at first, and `.grad` holds its sum until the ranks agree on a bucket for it.
  } else if (bucket == nullptr || bucket->sent) {
    const at::Tensor late = dense(std::exchange(gradient, {}));
    slot.late = slot.late.defined() ? slot.late + late : late;
  } else if (!slot.is_home(gradient)) {
    const at::Tensor home = slot.vacate_home();
    // With sharding `.grad` stays undefined, so the sum over micro-batches is ours to form.
    const bool adds = sharded && slot.local;
    adds ? home.add_(gradient.detach()) : home.copy_(dense(gradient));
    gradient = home;
  }
  if (sharded) gradient.reset();
  slot.local = true;
}

size_t Reducer::ready() const {
  size_t count = sent_;
  while (count < order_.size() && buckets_[order_[count]].awaited == 0) ++count;
  return count;
}

// Completes a bucket with what no hook has delivered. `.grad` is then undefined until the end of
// backward, so that autograd cannot add to a bucket that is under way.
void Reducer::fill(Bucket& bucket) {
  for (Slot* slot : bucket.slots) {
    const at::Tensor gradient = std::exchange(slot->parameter.mutable_grad(), {});
    if (options_.sharding == Sharding::none) slot->local = gradient.defined();
    if (slot->is_home(gradient) || (slot->local && !gradient.defined())) continue;
    const at::Tensor home = slot->vacate_home();
    slot->local ? home.copy_(dense(gradient)) : home.zero_();
  }
}

void Reducer::send(Bucket& bucket) {
  bucket.wait();
  if (bucket.sharding != Sharding::full) {
    fill(bucket);
  } else if (!bucket.gradients.defined()) {
    bucket.gradients = bucket.own_weights.new_zeros({bucket.elements});
  }
  bucket.send(communicator_, health_, options_.compression, site_);
}

void Reducer::send_first(size_t buckets) {
  while (sent_ < std::min(buckets, order_.size())) send(buckets_[order_[sent_++]]);
}

void Reducer::pause() {
  if (blocks_) blocks_->end_backward();
  for (Slot& slot : slots_) {
    if (slot.parameter.grad().defined()) slot.version = slot.parameter.grad()._version();
  }
}

Reducer::Closing Reducer::exchange_closing(Site site) {
  std::string flags;
  for (Slot& slot : slots_) {
    if (slot.bucket == nullptr && slot.local && !slot.late.defined()) {
      slot.local = slot.parameter.grad().defined();
      if (slot.local) slot.late = dense(std::exchange(slot.parameter.mutable_grad(), {}));
    }
    const bool unsent = slot.local && slot.bucket != nullptr &&
                        slot.bucket->sharding == Sharding::full && slot.bucket->gradients.defined();
    flags +=
        static_cast<char>((slot.local ? kUsed : 0) | (slot.late.defined() || unsent ? kLate : 0));
  }
  std::vector<uint32_t> order = order_;
  std::ranges::stable_sort(order, {}, [&](uint32_t index) {
    return std::ranges::find(filled_, &buckets_[index]) - filled_.begin();
  });
  const auto messages = communicator_.gather(
      {.operation = form_ == Form::exact ? "the end of ddp.backward" : "the end of loss.backward",
       .site = site.line() != 0 ? site : site_},
      wire::pack(form_ == Form::exact ? count_ : 1, flags, replica_.looks_edited(), order));

  Closing closing{.flags = std::move(flags)};
  // Counting down leaves us with rank 0's order.
  for (int rank = group_.size() - 1; rank >= 0; --rank) {
    int64_t count = 0;
    std::string_view theirs;
    bool edited = false;
    wire::unpack(messages[rank], count, theirs, edited, order_);
    closing.totals.count += count;
    if (count > 0) closing.totals.first_rank = rank;
    closing.edited |= edited;
    std::ranges::transform(closing.flags, theirs, closing.flags.begin(), std::bit_or<char>());
  }
  return closing;
}

// The second round, for gradients that no bucket took along: a re-entrant backward delivered them
// after it had left, or their parameter has been unfrozen and has no bucket yet.
void Reducer::reduce_late(const Closing& closing) {
  std::vector<Slot*> late;
  std::vector<Slot*> homeless;
  for (Slot& slot : slots_) {
    if ((closing.flags[slot.index] & kLate) == 0) continue;
    late.push_back(&slot);
    if (slot.bucket == nullptr) homeless.push_back(&slot);
  }
  add_buckets(homeless);

  std::set<const Bucket*> sent_again;
  for (Slot* slot : late) {
    Bucket& bucket = *slot->bucket;
    if (bucket.sharding == Sharding::full) {
      if (sent_again.insert(&bucket).second) send(bucket);
      bucket.wait();
      continue;
    }
    const at::Tensor sum =
        at::empty_strided(slot->sizes, slot->strides, bucket.gradients.options());
    slot->late.defined() ? sum.copy_(std::exchange(slot->late, {})) : sum.zero_();
    communicator_.run(
        health_.inspected({Collective::Kind::all_reduce, memory_of(sum), memory_of(sum)}),
        {.label = fmt::format("the late gradient of \"{}\"", slot->name)});
    slot->view(bucket.gradients).add_(sum);
  }
}

void Reducer::publish(const Closing& closing, int64_t divisor) {
  const bool sharded = options_.sharding != Sharding::none;
  undivided_by_ = sharded ? divisor : 1;
  for (Bucket& bucket : buckets_) {
    bucket.sent = false;
    if (divisor > 1 && !sharded) bucket.own_gradients.div_(divisor);
    if (divisor == 0 && bucket.sharding == Sharding::full) bucket.own_gradients.reset();
  }
  for (Slot& slot : slots_) {
    slot.local = false;
    slot.reduced = (closing.flags[slot.index] & kUsed) != 0 && divisor > 0;
    if (!slot.reduced || sharded) continue;
    const at::Tensor home = slot.view(slot.bucket->gradients);
    if (slot.kept.defined()) home.add_(std::exchange(slot.kept, {}));
    slot.parameter.mutable_grad() = home;
  }
  sent_ = 0;
  form_.reset();
  count_ = 0;
}

Totals Reducer::finish(Site site, const std::optional<Totals>& leaders) {
  if (blocks_) blocks_->end_backward();
  send_first(order_.size());
  const Closing closing = exchange_closing(site);
  for (Bucket& bucket : buckets_) bucket.wait();
  reduce_late(closing);

  const Totals totals = leaders.value_or(closing.totals);
  const bool adds_to_earlier =
      std::ranges::any_of(slots_, [](Slot& s) { return s.kept.defined(); });
  publish(closing, totals.count);
  put_back();
  replica_.broadcast_buffers(totals.first_rank);
  if (totals.count == 0) health_.forget();
  if (++reductions_ % options_.check_replicas_every == 0 || closing.edited) {
    replica_.check_agreement();
  }
  health_.conclude(adds_to_earlier, site.line() != 0 ? site : site_);
  return totals;
}

void Reducer::release_blocks() {
  if (blocks_) blocks_->release_all();
}

void Reducer::discard() {
  release_blocks();
  for (Bucket& bucket : buckets_) {
    bucket.wait();
    bucket.sent = false;
    if (bucket.sharding != Sharding::full) continue;
    bucket.gradients.reset();
    bucket.own_gradients.reset();
  }
  for (Slot& slot : slots_) {
    slot.local = slot.reduced = false;
    slot.kept.reset();
    slot.late.reset();
  }
  health_.forget();
  sent_ = 0;
  form_.reset();
  count_ = 0;
}

void Reducer::share_weights() {
  std::vector<PendingWork> gathers;
  for (const Bucket& bucket : buckets_) {
    if (bucket.sharding != Sharding::optimizer) continue;
    gathers.push_back(
        communicator_.post({Collective::Kind::all_gather, bucket.own_weights, bucket.weights},
                           {.label = bucket.label, .site = site_}));
  }
  for (PendingWork& gather : gathers) gather.wait();
}

}  // namespace lockstep::detail
