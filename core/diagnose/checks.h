#pragma once

#include <lockstep/core/params/replica.h>

namespace lockstep::detail {

/// Throws when the ranks' weights have drifted apart. Make it once they have the same weights.
std::shared_ptr<Observer> make_drift_check(Replica& replica);

/// Warns of the ways in which a ported loop computes something else than it did in one process.
std::shared_ptr<Observer> make_port_warnings(Replica& replica);

}  // namespace lockstep::detail
