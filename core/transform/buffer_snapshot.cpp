#include "buffer_snapshot.h"

#include <c10/core/impl/COW.h>

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/params/storage.h>

namespace lockstep::detail {
namespace {

// Larger buffers are mostly tables and masks that never change, so they are copied only on a write.
constexpr int64_t kLargeBuffer = int64_t{1} << 16;

at::Tensor clone_buffer(const at::Tensor& buffer) {
  if (buffer.layout() != at::kStrided) return buffer.clone();
  if (buffer.numel() >= kLargeBuffer) {
    if (auto lazy = c10::impl::cow::lazy_clone_storage(*buffer.storage().unsafeGetStorageImpl())) {
      return tensor_on(std::move(lazy), buffer.scalar_type(), buffer.sizes(), buffer.strides(),
                       buffer.storage_offset());
    }
  }
  return collapse_like(buffer, buffer).clone().expand_as(buffer);
}

}  // namespace

BufferSnapshot::BufferSnapshot(const torch::nn::Module& module) : module_(&module) {
  const PlainOperators plain;
  for (const auto& item : module.named_buffers()) {
    entries_.push_back({item.key(), clone_buffer(item.value().variable_data())});
  }
}

Scope BufferSnapshot::swap_in() const {
  if (entries_.empty()) return nullptr;
  const PlainOperators plain;
  struct Swapped {
    std::string name;
    at::Tensor buffer;
    at::Tensor data;
    Scope version;
  };
  const auto buffers = module_->named_buffers();
  std::vector<Swapped> swapped;
  for (const Entry& entry : entries_) {
    if (const at::Tensor* const buffer = buffers.find(entry.name)) {
      swapped.push_back({entry.name, *buffer, buffer->variable_data(), nullptr});
    }
  }
  auto next = swapped.begin();
  for (const Entry& entry : entries_) {
    if (next == swapped.end() || next->name != entry.name) continue;
    next->version = with_own_version_counter(next->buffer);
    next++->buffer.set_data(clone_buffer(entry.copy));
  }
  return {nullptr, [module = module_, swapped = std::move(swapped)](void*) mutable {
            // The forward may have assigned other tensors to the buffers, which get the values too.
            const auto now = module->named_buffers();
            for (; !swapped.empty(); swapped.pop_back()) {
              const Swapped& last = swapped.back();
              last.buffer.set_data(last.data);
              if (const at::Tensor* const buffer = now.find(last.name)) buffer->set_data(last.data);
            }
          }};
}

}  // namespace lockstep::detail
