#pragma once

#include <lockstep/models/causal_lm.h>

namespace lockstep::models::detail {

/// Picks each row's token from fp32 logits [rows, vocabulary], by the options' temperature, top-k,
/// top-p and min-p. `uniform` has a number from 0 to below 1 for each row, as fp64.
at::Tensor sample(const at::Tensor& logits, const at::Tensor& uniform,
                  const GenerationOptions& options);

}  // namespace lockstep::models::detail
