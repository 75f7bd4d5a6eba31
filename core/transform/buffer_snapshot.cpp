#include "buffer_snapshot.h"

#include <fmt/format.h>

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/params/storage.h>

namespace lockstep::detail {
namespace {

// BatchNorm updates its statistics without changing their version. So a buffer of their size is
// never taken for unchanged.
constexpr int64_t kLargeBuffer = int64_t{1} << 16;

at::Tensor clone_buffer(const at::Tensor& buffer) {
  if (buffer.layout() != at::kStrided) return buffer.clone();
  return collapse_like(buffer, buffer).clone().expand_as(buffer);
}

}  // namespace

BufferSnapshot::BufferSnapshot(const torch::nn::Module& module) : module_(&module) {
  const PlainOperators plain;
  for (const auto& item : module.named_buffers()) {
    const at::Tensor data = item.value().variable_data();
    entries_.push_back({item.key(), data, SavedVersion(item.value()), clone_buffer(data)});
  }
}

void BufferSnapshot::drop_unchanged() {
  for (Entry& entry : entries_) {
    if (entry.copy.numel() >= kLargeBuffer && entry.version.is_current()) entry.copy.reset();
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
    if (!entry.copy.defined() && !entry.version.is_current()) {
      throw std::invalid_argument(fmt::format(
          "buffer \"{}\" was changed in place between the forward of a recomputed block and its "
          "backward. Change it after backward, or assign a new tensor to it.",
          entry.name));
    }
    if (const at::Tensor* const buffer = buffers.find(entry.name)) {
      swapped.push_back({entry.name, *buffer, buffer->variable_data(), nullptr});
    }
  }
  auto next = swapped.begin();
  for (const Entry& entry : entries_) {
    if (next == swapped.end() || next->name != entry.name) continue;
    next->version = with_own_version_counter(next->buffer);
    next++->buffer.set_data(entry.copy.defined() ? clone_buffer(entry.copy) : entry.original);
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
