#pragma once

#include <lockstep/trainer/model.h>

namespace lockstep::trainer::classify {

/// The MLP, the ResNets and the VMambas.
void register_models(Trainer& trainer);
void register_torchscript(Trainer& trainer);

}  // namespace lockstep::trainer::classify
