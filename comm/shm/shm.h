#pragma once

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

/// Collective. CPU tensors through shared memory. Null on every rank if there is too little of it.
std::unique_ptr<Transport> make_shm_transport(ControlChannel& channel);

}  // namespace lockstep::detail
