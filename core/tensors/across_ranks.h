#pragma once

#include <lockstep/comm/communicator.h>

// Making tensors the same on all ranks, and finding out whether they are.
namespace lockstep::detail {

/// Collective. Gives every rank the values that `root` has, unseen by autograd.
void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info);

/// A checksum of each tensor's bits, for comparing the ranks of one job. A GPU computes its own, so
/// only a few numbers go to the host, which waits once.
std::vector<uint64_t> checksums(const std::vector<at::Tensor>& tensors);

/// A weaker checksum of a bucket, which takes one pass and stays on the device. It is the sum of
/// the bucket's 64-bit words.
inline at::Tensor sum_of_bits(const at::Tensor& bucket) { return bucket.view(at::kLong).sum(); }

/// What a thing is called, and then its traits, each worded to follow "is".
using Description = std::vector<std::string>;
Description describe_tensor(std::string title, const at::Tensor& tensor);

/// Collective. Unless all ranks describe the same things, it throws the first difference from rank
/// 0, followed by `advice`.
void require_same(Communicator& communicator, const Call& call, const std::vector<Description>& own,
                  std::string_view advice);

}  // namespace lockstep::detail
