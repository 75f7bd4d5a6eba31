#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

// The fused operators of lockstep's models, for its own use. Each has a version in plain operators,
// which serves double backward, and any input that the kernels do not take.
namespace lockstep::models::detail {

/// The dtype in which a product with that tensor would compute: autocast's, or its own.
LOCKSTEP_API at::ScalarType product_dtype(const at::Tensor& tensor);

/// A branch that joins the residual stream, as x + keep · keep_scale · values.
struct Branch {
  at::Tensor values;
  /// For drop path: 0 or 1 for each sample, in fp32. Without it all are kept.
  at::Tensor keep = {};
  double keep_scale = 1;
};

/// Over the last dimension: (norm(x) · weight + bias) · silu(gate). The last two may be undefined.
struct Norm {
  at::Tensor weight;
  at::Tensor bias;
  at::ScalarType dtype = at::kFloat;
  at::Tensor gate = {};
  double eps = 1e-5;
  /// False for RMSNorm.
  bool centres = true;
};

struct Normed {
  /// Go on with this even without a branch, so that backward adds the two gradients in its own
  /// pass.
  at::Tensor sum;
  at::Tensor normed;
};

/// Adds the branch and normalises the sum. Either part may be left undefined.
LOCKSTEP_API Normed add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm);
LOCKSTEP_API Normed plain_add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm);

/// silu of a depthwise 3 × 3 convolution with padding, on [batch, H, W, channels].
LOCKSTEP_API at::Tensor conv_silu(const at::Tensor& x, const at::Tensor& weight,
                                  const at::Tensor& bias);
LOCKSTEP_API at::Tensor plain_conv_silu(const at::Tensor& x, const at::Tensor& weight,
                                        const at::Tensor& bias);

/// The parameters of SS2D that give the scan its inputs, in their published shapes.
struct ScanWeights {
  at::Tensor x_proj;
  at::Tensor dt_projs;
  at::Tensor dt_bias;
  at::Tensor a_logs;
  at::Tensor ds;
};

/// Projects the map to delta, B and C in its own dtype, and gives it to `cross_scan`.
LOCKSTEP_API at::Tensor projected_scan(const at::Tensor& u, const ScanWeights& weights);
LOCKSTEP_API at::Tensor plain_projected_scan(const at::Tensor& u, const ScanWeights& weights);

/// gelu(x + bias), with the bias along the last dimension, in the dtype of x.
LOCKSTEP_API at::Tensor bias_gelu(const at::Tensor& x, const at::Tensor& bias);
LOCKSTEP_API at::Tensor plain_bias_gelu(const at::Tensor& x, const at::Tensor& bias);

/// silu(gate) · up
LOCKSTEP_API at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
LOCKSTEP_API at::Tensor plain_swiglu(const at::Tensor& gate, const at::Tensor& up);

/// Rotary embedding of [batch, T, heads, D]. `cos` and `sin` are [T, 1, D / 2], and get no
/// gradient.
LOCKSTEP_API at::Tensor rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);
LOCKSTEP_API at::Tensor plain_rope(const at::Tensor& x, const at::Tensor& cos,
                                   const at::Tensor& sin);

/// A mask of dropout. A tensor is cut into as many equal runs as there are seeds, and whether an
/// element is kept follows from its run's seed, the mask's number and its place in the run.
struct Mask {
  at::Tensor seeds;
  int64_t number = 0;
  /// The probability of a zero.
  double p = 0;
};

/// Its zeros and ones, in fp32.
LOCKSTEP_API at::Tensor values_of(const Mask& mask, at::IntArrayRef shape);
/// x · mask / (1 - p)
LOCKSTEP_API at::Tensor masked(const at::Tensor& x, const Mask& mask);

struct Exponentials {
  at::Tensor values;
  /// Of each row, before it is scaled and rounded.
  at::Tensor sums;
};

/// exp(logits - shift) · scale in that dtype, for a softmax that goes in chunks. `shift` and
/// `scale` are [rows, 1] in the dtype of `logits`, and `scale` may be undefined. It has no
/// gradient, and may overwrite `logits`.
LOCKSTEP_API Exponentials shifted_exp(const at::Tensor& logits, const at::Tensor& shift,
                                      const at::Tensor& scale, at::ScalarType dtype);
LOCKSTEP_API Exponentials plain_shifted_exp(const at::Tensor& logits, const at::Tensor& shift,
                                            const at::Tensor& scale, at::ScalarType dtype);

}  // namespace lockstep::models::detail
