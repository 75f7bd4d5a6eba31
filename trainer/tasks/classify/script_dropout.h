#pragma once

#include <torch/csrc/jit/api/module.h>

namespace lockstep::trainer::classify {

/// Makes a script's dropout and drop path follow the sample, as those of the built-in models do.
/// Call it before the script first runs.
void draw_masks_by_sample(const torch::jit::Module& script);

}  // namespace lockstep::trainer::classify
