#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>

// For losses that span the whole batch, such as contrastive and Dice losses. Let every rank compute
// the whole loss. Then `loss.backward()` and `ddp.backward_mean` both give one process's gradient,
// for shares of any size. These calls are collective, and so is their backward.
namespace lockstep {

/// All ranks' rows in rank order, as one tensor. A rank may have any number of rows, or none.
/// Backward sums the ranks' gradients of the result, and gives each rank its rows of that sum.
LOCKSTEP_API at::Tensor gather_with_gradient(const ProcessGroup& group, const at::Tensor& rows,
                                             Site = Site::current());

/// The sum of a tensor over the ranks. Backward gives each rank the sum of the ranks' gradients of
/// the result.
LOCKSTEP_API at::Tensor sum_with_gradient(const ProcessGroup& group, const at::Tensor& tensor,
                                          Site = Site::current());

}  // namespace lockstep
