#pragma once

#include <memory>

#include <lockstep/comm/control/channel.h>

namespace lockstep::detail {

/// Collective. The control exchange through shared memory, which takes about a microsecond where
/// TCP takes tens. Null on every rank if they cannot share memory.
std::unique_ptr<Exchange> make_shm_exchange(ControlChannel& channel);

}  // namespace lockstep::detail
