#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/row_seeds.h>

// These follow the `nn::RowSeeds` around them if the first dimension is the batch's, or a multiple
// of it. Otherwise they draw from the default generator of the tensor's device.
namespace lockstep::models {

/// As `torch::dropout`. It saves no mask for backward, which draws the same one again.
LOCKSTEP_API at::Tensor dropout(const at::Tensor& x, double p, bool training);

/// As `torch::feature_dropout`, which drops whole channels of [batch, channels, …].
LOCKSTEP_API at::Tensor feature_dropout(const at::Tensor& x, double p, bool training);

/// Zeros with the probability `p`, and otherwise ones, in fp32.
LOCKSTEP_API at::Tensor keep_mask(at::IntArrayRef shape, double p, c10::Device device);

}  // namespace lockstep::models
