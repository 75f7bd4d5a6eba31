#pragma once

#include <memory>

#include <lockstep/data/dataset.h>

namespace lockstep::trainer::classify {

/// The α of each Beta(α, α), or 0 for off. With both on, each pair gets one of them.
struct MixOptions {
  bool is_on() const { return mixup > 0 || cutmix > 0; }

  double mixup = 0;
  double cutmix = 0;
};

/// Mixes the first two samples of a step's batch with each other, then the next two, and so on,
/// however the batch is split. A batch gains "other_labels", and the weight "own" that a sample's
/// own label keeps.
std::shared_ptr<data::Dataset> mixed_in_pairs(std::shared_ptr<data::Dataset> samples,
                                              const MixOptions& options);

}  // namespace lockstep::trainer::classify
