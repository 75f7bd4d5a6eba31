#pragma once

#include <lockstep/comm/process_group.h>
#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

/// Makes every BatchNorm in the model take its statistics over all ranks' batches. That covers
/// LibTorch's BatchNorm1d, 2d and 3d, lockstep's, and those in TorchScript, and none is replaced.
/// Their forward and backward are then collective in training, so a rank without samples runs them
/// on zero rows. Attaching a model does this by default, so call it for a model that is not
/// attached, such as a teacher.
LOCKSTEP_API void synchronize_batch_norm(const ProcessGroup& group, const ModelView& model);

namespace detail {
/// Whether a call of the layer with that `Layer::norm_key` would span the ranks here, in training.
LOCKSTEP_API bool is_synchronized_now(const at::Tensor& norm_key);
}  // namespace detail

}  // namespace lockstep
