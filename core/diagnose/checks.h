#pragma once

#include <lockstep/core/params/replica.h>

namespace lockstep::detail {

/// Throws when the ranks' weights have drifted apart. Make it once they have the same weights.
std::shared_ptr<Observer> make_drift_check(Replica& replica);

/// Throws if a traced model is in the wrong mode or an embedding counts the batch's tokens, and
/// warns of ports that waste time or memory.
std::shared_ptr<Observer> make_port_checks(Replica& replica);

}  // namespace lockstep::detail
