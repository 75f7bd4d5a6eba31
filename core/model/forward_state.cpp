#include "forward_state.h"

#include <c10/core/impl/COW.h>
#include <fmt/format.h>

#include <lockstep/core/precision.h>
#include <lockstep/core/tensors/generators.h>

namespace lockstep::detail {
namespace {

// Large buffers are mostly tables and masks that never change, so they are copied only on a write.
at::Tensor clone_buffer(const at::Tensor& buffer) {
  constexpr int64_t kLarge = int64_t{1} << 16;
  if (buffer.layout() != at::kStrided) return buffer.clone();
  if (buffer.numel() >= kLarge) {
    if (auto lazy = c10::impl::cow::lazy_clone_storage(*buffer.storage().unsafeGetStorageImpl())) {
      return tensor_on(std::move(lazy), buffer.scalar_type(), buffer.sizes(), buffer.strides(),
                       buffer.storage_offset());
    }
  }
  return collapse_like(buffer, buffer).clone().expand_as(buffer);
}

}  // namespace

ForwardState::ForwardState(const ModelView& model, c10::Device device)
    : device_(device), random_(device) {
  const PlainOperators plain;
  for (const ModelView::Entry& entry : model.layers()) {
    training_.emplace_back(entry.layer, entry.layer->is_training());
    for (const auto& [name, tensor] : entry.layer->parameters()) {
      weights_.push_back({entry.name_of(name), tensor, tensor.requires_grad(), SavedVersion(tensor),
                          WriteMark(tensor)});
    }
    for (const auto& [name, tensor] : entry.layer->buffers())
      buffers_.push_back({entry.layer, name, clone_buffer(tensor.variable_data())});
  }
}

void ForwardState::after_forward() {
  for (Weight& weight : weights_) {
    // An edit of a trainable weight is a clamp or the like, which may well be repeated.
    const WriteMark before = std::exchange(weight.mark, WriteMark(weight.tensor));
    const bool edited = before.storage == weight.mark.storage && before != weight.mark;
    if (edited && !weight.requires_grad) {
      throw std::invalid_argument(fmt::format(
          "a forward that runs twice changes its frozen parameter \"{}\" each time. Register that "
          "tensor as a buffer.",
          weight.name));
    }
    weight.version = SavedVersion(weight.tensor);
  }
}

// Exchanges the stored flags with the present ones. All are read before any is set, since `train`
// also sets the layers within, and a tensor may be listed twice.
void ForwardState::swap_flags() {
  const auto training = training_;
  for (auto& [layer, flag] : training_) flag = layer->is_training();
  for (const auto& [layer, flag] : training) {
    if (layer->is_training() != flag) layer->train(flag);
  }
  const std::vector<Weight> weights = weights_;
  for (Weight& each : weights_) each.requires_grad = each.tensor.requires_grad();
  for (const Weight& each : weights) {
    if (each.tensor.requires_grad() != each.requires_grad)
      each.tensor.set_requires_grad(each.requires_grad);
  }
}

Scope ForwardState::swap_in_buffers() const {
  const PlainOperators plain;
  auto undos = std::make_shared<std::vector<Scope>>();
  for (const Buffer& stored : buffers_) {
    const at::Tensor buffer = stored.layer->find(stored.name);
    if (!buffer.defined()) continue;
    undos->push_back(defer([&stored, buffer, present = buffer.variable_data(),
                            version = with_own_version_counter(buffer)] {
      buffer.set_data(present);
      // The forward may have assigned another tensor to the buffer, which gets the values too.
      if (const at::Tensor now = stored.layer->find(stored.name); now.defined())
        now.set_data(present);
    }));
    buffer.set_data(clone_buffer(stored.copy));
  }
  // A buffer may be listed twice, so they go back in reverse order.
  return defer([undos] {
    while (!undos->empty()) undos->pop_back();
  });
}

void ForwardState::run(const std::function<void()>& forward) {
  for (Weight& weight : weights_) {
    weight.version.check();
    weight.mark = WriteMark(weight.tensor);
  }
  const Scope buffers = swap_in_buffers();
  const Scope generators = borrow_generators(device_);
  random_.restore();
  const nn::RowSeeds seeds(draws_);
  swap_flags();
  const Scope go_on = defer([&] { swap_flags(); });
  const Scope region = enter_region(region_);
  const at::AutoGradMode enable(true);
  const Autocast on_cpu(at::kCPU, dtype_on_cpu_);
  const Autocast on_device(device_, dtype_on_device_);
  forward();
  after_forward();
}

}  // namespace lockstep::detail
