#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A checksum of each tensor's bits, for comparing ranks of one job. A GPU computes its own, so
/// only a few numbers go to the host, which waits once.
std::vector<uint64_t> checksums(const std::vector<at::Tensor>& tensors);

}  // namespace lockstep::detail
