#pragma once

#include <torch/nn/module.h>

namespace lockstep::detail {

/// Has each `nn::Linear` of the model write its weight gradient straight into the bucket, whenever
/// that place is free. This saves one copy and changes no result. Once the model is detached, the
/// layers behave as before.
void write_gradients_into_buckets(torch::nn::Module& model);

}  // namespace lockstep::detail
