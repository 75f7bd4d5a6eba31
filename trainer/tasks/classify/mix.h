#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/data/random.h>

namespace lockstep::trainer::classify {

/// The α of each Beta(α, α), or 0 for off. With both on, each batch gets one of them.
struct MixOptions {
  double mixup = 0;
  double cutmix = 0;
};

/// Mixes each sample of a batch with its mirror in the batch, in place. Returns the weight that a
/// sample's own label keeps.
double mix_with_reverse(const at::Tensor& images, const MixOptions& options, data::Random& random);

}  // namespace lockstep::trainer::classify
