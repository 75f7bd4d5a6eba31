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

/// The inputs of `selective_scan`, of which some may be left out, as mamba_ssm takes them.
struct SequenceScan {
  at::Tensor u;           ///< [batch, GE, L]
  at::Tensor delta;       ///< [batch, GE, L]
  at::Tensor A;           ///< [GE, N]
  at::Tensor B;           ///< [batch, G, N, L], or [batch, N, L], or [GE, N] for all steps
  at::Tensor C;           ///< like B
  at::Tensor D;           ///< [GE], or undefined
  at::Tensor delta_bias;  ///< [GE], or undefined
  bool delta_softplus = true;
};

/// `selective_scan` as one fused kernel, for the CPU and for CUDA. It returns y in fp32, or in fp64
/// from the plain loop. If `last_state` is given, it gets the last h as [batch, GE, N], without a
/// graph.
LOCKSTEP_API at::Tensor sequence_scan(const SequenceScan& inputs, at::Tensor* last_state = nullptr);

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
