#pragma once

#include <lockstep/launcher/launch.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::launcher {

/// Asks the system for this process's resources, all but the GPUs.
Resources inspect_host(const Launch& launch, const Environment& environment);

}  // namespace lockstep::launcher
