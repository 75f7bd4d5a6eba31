#pragma once

#include <lockstep/trainer/trainer.h>

namespace lockstep::trainer::segment {

/// Registers `vm_unet` and `upernet`.
void register_models(Trainer& trainer);

}  // namespace lockstep::trainer::segment
