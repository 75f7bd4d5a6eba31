#pragma once

#include <lockstep/core/transform/batch_norm.h>

// Synchronised BatchNorm from the operators that CUDA has for it, with one collective each way.
namespace lockstep::detail {

/// All ranks take the same path, since this looks only at the device and the layer's dtypes.
bool has_cuda_batch_norm(const at::Tensor& weight, const NormArguments& norm);

struct CudaBatchNorm {
  at::Tensor y;
  at::Tensor mean;
  at::Tensor inverse_std;
  /// The values of a channel on all ranks together, as one int32.
  at::Tensor count;
};

/// Collective.
CudaBatchNorm cuda_batch_norm(SyncedLayer& layer, const at::Tensor& x, const at::Tensor& weight,
                              const at::Tensor& bias, const NormArguments& norm);

/// Collective. The gradients of the input, the weight and the bias.
std::array<at::Tensor, 3> cuda_batch_norm_backward(const SyncedLayer& layer,
                                                   const at::Tensor& of_output, const at::Tensor& x,
                                                   const at::Tensor& weight,
                                                   const CudaBatchNorm& saved);

}  // namespace lockstep::detail
