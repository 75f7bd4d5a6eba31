#include "buffer_pool.h"

#include <ATen/Functions.h>

namespace lockstep::detail {

at::Tensor BufferPool::empty(int64_t elements, at::TensorOptions options) {
  if (!options.device().is_cpu() || elements == 0) return at::empty({elements}, options);
  const auto bytes = static_cast<int64_t>(elements * options.dtype().itemsize());
  const auto is_free = [](const at::Tensor& memory) { return memory.use_count() == 1; };
  auto found = std::ranges::find_if(memories_, [&](const at::Tensor& memory) {
    return is_free(memory) && memory.numel() >= bytes;
  });
  if (found == memories_.end()) {
    // One that is too small makes way, so the pool never has more than were in use at once.
    found = std::ranges::find_if(memories_, is_free);
    if (found == memories_.end()) found = memories_.emplace(found);
    *found = at::empty({bytes}, at::kByte);
  }
  return at::from_blob(found->data_ptr(), {elements}, [memory = *found](void*) {}, options);
}

}  // namespace lockstep::detail
