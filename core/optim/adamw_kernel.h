#pragma once

#include <cstdint>
#include <span>

namespace lockstep::detail {

/// The numbers of one AdamW step.
struct AdamwStep {
  float gradient_divisor;
  /// 1 − lr · weight_decay
  float decay;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  /// lr / (1 − beta1^step), and 1 / sqrt(1 − beta2^step)
  float step_size;
  float inverse_correction;
  float eps;
};

struct AdamwArrays {
  float* weights;
  float* gradients;
  float* exp_avg;
  float* exp_avg_sq;
  /// Other ranks' copies of the weights. Without any, the gradients are left divided, as LibTorch's
  /// fused step leaves them.
  std::span<float* const> mirrors;
};

/// Steps so many weights and shares them, in one pass. Its bits depend neither on the processor nor
/// on where a tensor is cut.
void adamw_on_cpu(const AdamwStep& step, const AdamwArrays& arrays, int64_t count);

}  // namespace lockstep::detail
