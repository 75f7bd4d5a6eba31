#pragma once

#include <lockstep/comm/process_group.h>

namespace torch::autograd {
struct Node;
}

namespace lockstep::detail {

/// Describes the code that runs inside the forward of a `DataParallel`.
struct Region {
  ProcessGroup group;
  /// Whether each rank has its own rows. Otherwise all ranks compute the whole batch.
  bool is_split;
  bool syncs_batch_norm;
};

/// This thread is in `region`, which may be null, while the result lives. The nodes that autograd
/// records meanwhile belong to it.
Scope enter_region(std::shared_ptr<const Region> region);
/// The region that this thread is in, or null. In backward that is the region of the node which is
/// running, so a forward that the node repeats is in it too.
std::shared_ptr<const Region> current_region();
std::shared_ptr<const Region> region_of(const torch::autograd::Node& node);

/// Where a tensor goes as it crosses the border of a split region.
enum class Crossing : uint8_t {
  inward,   ///< It was the same on all ranks, and becomes this rank's own.
  outward,  ///< It was this rank's own, and becomes the same on all ranks.
  none,     ///< It stays the same on all ranks.
};

using LinearMap = std::function<at::Tensor(const at::Tensor&)>;

/// Applies `forward` without recording it, and has backward apply `backward`, which is recorded.
/// `forward` must return a new tensor.
at::Tensor cross(Crossing crossing, const at::Tensor& input, const LinearMap& forward,
                 LinearMap backward);
/// The crossing that made this node, or `none`.
Crossing crossing_of(const torch::autograd::Node& node);

}  // namespace lockstep::detail
