#pragma once

#include <lockstep/trainer/config/variables.h>

namespace lockstep::trainer {

/// Throws std::invalid_argument, with the nearest key, unless the entry belongs to one.
void check_known(const Entry& entry, const std::list<Declaration>& keys);

}  // namespace lockstep::trainer
