#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::trainer {

/// Runs the model on so many samples, on that device.
using Forward = std::function<at::Tensor(int64_t samples, c10::Device device)>;

/// The memory that a forward and backward of `rows` samples take on a device, beyond the weights
/// and their gradients. It is measured on a few samples. For a GPU, the model is given its
/// `weights` and left there.
int64_t measure_activations(torch::nn::Module& model, const nn::Weights& weights,
                            const Forward& forward, int64_t rows, c10::Device device);

}  // namespace lockstep::trainer
