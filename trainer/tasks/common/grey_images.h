#pragma once

#include <ATen/core/Tensor.h>

// The built-in models take grey images as three equal channels, so that their tensors are those of
// the published models.
namespace lockstep::trainer {

/// The number of input channels of a model for images that have so many.
inline int64_t model_channels(int64_t of_images) { return of_images == 1 ? 3 : of_images; }

/// Gives [batch, channels, height, width] that number of channels, without a copy.
inline at::Tensor in_colour(const at::Tensor& images) {
  return images.size(1) == 1 ? images.expand({-1, 3, -1, -1}) : images;
}

}  // namespace lockstep::trainer
