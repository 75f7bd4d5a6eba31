#pragma once

#include <torch/nn/module.h>

namespace lockstep::detail {

/// Has each `nn::Linear` of the model compute its weight's gradient right into the bucket, whenever
/// its slot can lend that place. It saves a copy and changes no result. A layer whose weight has no
/// slot any more behaves as before.
void write_gradients_into_buckets(torch::nn::Module& model);

}  // namespace lockstep::detail
