#pragma once

#include <lockstep/trainer/config/variables.h>

namespace lockstep::trainer {

/// Throws std::invalid_argument unless the entry belongs to a key. The error names the key that was
/// probably meant, or else those of the entry's section.
void check_known(const Entry& entry, const std::list<Declaration>& keys);

}  // namespace lockstep::trainer
