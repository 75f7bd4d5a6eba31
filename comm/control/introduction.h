#pragma once

#include <lockstep/comm/control/connections.h>

namespace lockstep::detail {

/// Rank 0 listens at MASTER_ADDR and MASTER_PORT for as long as the result lives, and hands its
/// invitation to each process that knows the launcher's id of this attempt. `interface` is as for
/// `connect_ranks`.
Introduction introduce_directly(const launcher::Launch& launch, const std::string& interface,
                                Seconds timeout);

/// The error of a rank that has found nobody at MASTER_ADDR and MASTER_PORT.
std::runtime_error missing_rank_zero(const launcher::Launch& launch);

}  // namespace lockstep::detail
