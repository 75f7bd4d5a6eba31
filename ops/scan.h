#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

namespace lockstep::models {

/// Mamba's selective scan, as a plain loop over the steps. With G groups of E channels and a state
/// of size N: `u` and `delta` are [batch, GE, L], `A` is [GE, N], `B` and `C` are [batch, G, N, L],
/// `D` and `delta_bias` are [GE]. From h = 0, each step does
///
///     d = softplus(delta + delta_bias);  h = exp(d·A)·h + d·B·u;  y = Σ C·h + D·u
///
/// It computes in fp32, or fp64 if `u` is, and returns [batch, GE, L] in that dtype.
LOCKSTEP_API at::Tensor selective_scan(const at::Tensor& u, const at::Tensor& delta,
                                       const at::Tensor& A, const at::Tensor& B,
                                       const at::Tensor& C, const at::Tensor& D,
                                       const at::Tensor& delta_bias);

/// A feature map, and what its four routes need: by rows, by columns, and each of them backwards.
/// Everything is indexed by pixel, not by step.
struct CrossScan {
  at::Tensor u;           ///< [batch, H, W, E]
  at::Tensor delta;       ///< [4, batch, H, W, E]
  at::Tensor A;           ///< [4E, N]
  at::Tensor B;           ///< [4, batch, H, W, N]
  at::Tensor C;           ///< [4, batch, H, W, N]
  at::Tensor D;           ///< [4E]
  at::Tensor delta_bias;  ///< [4E]
};

/// Scans the map along the four routes and sums the results: [batch, H, W, E], in fp32. One fused
/// kernel for the CPU and one for CUDA; `u` and `delta` may have 16 bits.
LOCKSTEP_API at::Tensor cross_scan(const CrossScan& inputs);

/// The same through `selective_scan`, for any device and for fp64.
LOCKSTEP_API at::Tensor cross_scan_reference(const CrossScan& inputs);

}  // namespace lockstep::models
