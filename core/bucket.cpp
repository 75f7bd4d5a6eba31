#include "bucket.h"

#include <ATen/ExpandUtils.h>
#include <fmt/format.h>

#include <lockstep/core/health.h>

namespace lockstep::detail {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kSmallestBucket = int64_t{1} << 20;

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

}  // namespace

Slot::Slot(Reducer& reducer, size_t index, std::string name, at::Tensor parameter)
    : reducer(reducer),
      index(index),
      name(std::move(name)),
      parameter(std::move(parameter)),
      dtype(this->parameter.scalar_type()),
      sizes(this->parameter.sizes().vec()),
      strides(at::infer_dense_strides(sizes, this->parameter.strides())) {
  if (this->parameter.is_non_overlapping_and_dense()) strides = this->parameter.strides().vec();
}

at::Tensor Slot::view(const at::Tensor& buffer) const {
  // Not a view as autograd sees it: zero_grad refuses those, and views share a version counter.
  return buffer.as_strided(sizes, strides, offset).variable_data();
}

int64_t Slot::own_begin() const {
  return std::clamp<int64_t>(bucket->own_begin - offset, 0, parameter.numel());
}

at::Tensor Slot::own(const at::Tensor& own_buffer) const {
  const auto clamp = [&](int64_t position) {
    return std::clamp<int64_t>(position - bucket->own_begin, 0, own_buffer.numel());
  };
  return own_buffer.slice(0, clamp(offset), clamp(offset + parameter.numel()));
}

Part Slot::part(const at::Tensor& own_values) const {
  if (bucket->sharding == Sharding::none) return {own_values.as_strided(sizes, strides)};
  return {own_values, own_begin(), sizes, strides};
}

at::Tensor Slot::own_weights() const {
  if (bucket->sharding == Sharding::full) return own(bucket->own_weights);
  const bool laid_out = parameter.strides() == at::IntArrayRef(strides);
  if (bucket->sharding == Sharding::none) {
    if (!laid_out) {
      parameter.set_data(
          at::empty_strided(sizes, strides, parameter.options()).copy_(parameter.detach()));
    }
    return memory_of(parameter);
  }
  if (!laid_out || !parameter.is_alias_of(bucket->weights)) {
    parameter.set_data(view(bucket->weights).copy_(parameter.detach().clone()));
  }
  return own(bucket->own_weights);
}

bool Slot::is_home(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.has_storage() && bucket != nullptr &&
         bucket->gradients.defined() && tensor.is_alias_of(bucket->gradients) &&
         tensor.storage_offset() == offset;
}

at::Tensor Slot::lend_home() {
  if (bucket == nullptr || bucket->sharding == Sharding::full || bucket->sent) return {};
  const bool unused = reduced && bucket->sharding != Sharding::none;
  const bool taken =
      local || unused || parameter.grad().defined() || is_home(kept) || !lent.expired();
  if (taken || parameter.scalar_type() != dtype || parameter.sizes() != at::IntArrayRef(sizes) ||
      parameter.device() != bucket->gradients.device()) {
    return {};
  }
  at::Tensor home = view(bucket->gradients);
  lent = decltype(lent)(home.getIntrusivePtr());
  return home;
}

at::Tensor Slot::vacate_home() {
  if (is_home(kept)) kept = kept.clone();
  if (const at::Tensor borrowed(lent.lock()); is_home(borrowed))
    borrowed.set_data(borrowed.clone());
  return view(bucket->gradients);
}

Bucket::Bucket(Communicator& communicator, std::vector<Slot*> slots, Sharding sharding)
    : slots(std::move(slots)),
      sharding(sharding),
      label(fmt::format("the bucket of \"{}\"", this->slots.front()->name)) {
  for (Slot* slot : this->slots) {
    slot->bucket = this;
    slot->offset = elements;
    elements += round_up(slot->parameter.numel(), kAlignment);
  }
  const at::ScalarType dtype = this->slots.front()->dtype;
  if (sharding == Sharding::none) {
    own_gradients = gradients = communicator.allocate(elements, dtype);
    return;
  }
  elements = round_up(elements, kAlignment * communicator.size());
  const int64_t slice = elements / communicator.size();
  own_begin = slice * communicator.rank();
  if (sharding == Sharding::full) {
    own_weights = at::zeros({slice}, at::TensorOptions(dtype).device(communicator.device()));
    return;
  }
  gradients = communicator.allocate(elements, dtype);
  own_gradients = gradients.narrow(0, own_begin, slice);
  weights = communicator.allocate(elements, dtype);
  own_weights = weights.narrow(0, own_begin, slice);
  for (const Slot* slot : this->slots) slot->own_weights();
}

void Bucket::send(Communicator& communicator, Health& health,
                  std::optional<at::ScalarType> compression, Site site) {
  const bool compresses = compression && gradients.scalar_type() == at::kFloat;
  const at::Tensor input = compresses ? gradients.to(*compression) : gradients;
  const bool whole = sharding == Sharding::none;
  const at::Tensor output = whole ? input : input.narrow(0, own_begin, own_weights.numel());
  in_flight = communicator.post(
      health.inspected(
          {whole ? Collective::Kind::all_reduce : Collective::Kind::reduce_scatter, input, output}),
      {.label = label, .site = site});
  in_flight->start();
  sent = true;
  if (sharding != Sharding::full && !compresses) return;

  in_flight->join = [this, output, join = std::move(in_flight->join)] {
    if (join) join();
    if (sharding != Sharding::full) {
      own_gradients.copy_(output);
    } else if (own_gradients.defined()) {
      own_gradients.add_(output);
    } else {
      own_gradients = output.to(own_weights.options(), /*non_blocking=*/false, /*copy=*/true);
    }
  };
  if (sharding == Sharding::full) gradients.reset();
}

void Bucket::wait() {
  if (in_flight) std::exchange(in_flight, {})->wait();
}

std::vector<std::vector<Slot*>> plan_buckets(const std::vector<Slot*>& slots,
                                             int64_t bucket_bytes) {
  struct Filling {
    size_t index;
    int64_t bytes;
  };
  std::vector<std::vector<Slot*>> plan;
  std::map<at::ScalarType, Filling> filling;
  int64_t limit = std::min(kSmallestBucket, bucket_bytes);
  for (size_t index = 0; index < slots.size(); ++index) {
    Slot* const slot = slots[index];
    const auto [entry, is_new] = filling.try_emplace(slot->dtype, Filling{plan.size(), 0});
    if (is_new) plan.emplace_back();
    plan[entry->second.index].push_back(slot);
    entry->second.bytes += static_cast<int64_t>(slot->parameter.nbytes());
    // A bias stays with its weight. It comes as late as that does, and would hold up the next
    // bucket.
    const bool bias_follows =
        index + 1 < slots.size() && slots[index + 1]->sizes.size() == 1 && slot->sizes.size() > 1;
    if (entry->second.bytes < limit || bias_follows) continue;
    filling.erase(entry);
    limit = std::min(limit * 2, bucket_bytes);
  }
  return plan;
}

}  // namespace lockstep::detail
