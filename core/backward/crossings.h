#pragma once

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/sampler.h>

// The differentiable maps between tensors that are the same on all ranks and tensors that are each
// rank's own. The derivative of each is its counterpart, so they can be differentiated to any
// order.
//
// The buckets take the mean over the N ranks. A tensor that all ranks have therefore gets its true
// gradient, and one of a rank's own gets N times that. So a parameter may be used on both sides.
namespace lockstep::detail {

using Coordinator = std::shared_ptr<BackwardCoordinator>;
/// It is shown the gradient of a result.
using GradientCheck = std::function<void(const at::Tensor&)>;

/// How a tensor is cut along one dimension.
struct Cut {
  int64_t dim;
  /// The rows of the whole batch, and the length that each has in that dimension.
  int64_t rows;
  int64_t length_of_row = 1;

  Share of(int rank, int ranks) const;
};

/// A copy of this rank's rows. Its backward is collective.
at::Tensor split_rows(const Coordinator& coordinator, const at::Tensor& whole, const Cut& cut);
/// Collective. All ranks' rows.
at::Tensor join_rows(const Coordinator& coordinator, const at::Tensor& own, const Cut& cut,
                     const GradientCheck& check = {});

/// A copy for this rank's own use. Its backward is collective.
at::Tensor copy_to_rank(const Coordinator& coordinator, const at::Tensor& shared);
/// Collective. The sum of the ranks' tensors.
at::Tensor sum_of_ranks(const Coordinator& coordinator, const at::Tensor& own,
                        const GradientCheck& check = {});

/// Collective. Rank 0's bits, of a tensor that all ranks have computed alike. `crossing` says
/// whether they did so inside a split region.
at::Tensor take_from_first(const Coordinator& coordinator, const at::Tensor& own, Crossing crossing,
                           const GradientCheck& check);

}  // namespace lockstep::detail
