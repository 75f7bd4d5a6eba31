#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Memory for the whole weights and gradients of sharded blocks, which come and go at every block.
/// On the CPU that would fragment the heap, so their memory is reused. A GPU's allocator does that
/// by itself.
class BufferPool {
 public:
  /// Like `at::empty`. The result has a storage of its own, whose memory is reused once that ends.
  at::Tensor empty(int64_t elements, at::TensorOptions options);

 private:
  std::vector<at::Tensor> memories_;
};

}  // namespace lockstep::detail
