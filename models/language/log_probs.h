#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::models {

/// log_softmax(hidden · weightᵀ) at each row's label, in fp32. Only about `chunk_elements` logits
/// exist at a time, in backward too.
at::Tensor label_log_probs(const at::Tensor& hidden, const at::Tensor& weight,
                           const at::Tensor& labels, int64_t chunk_elements);

}  // namespace lockstep::models
