#pragma once

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

bool built_with_nccl();

/// The UUIDs of the GPUs that this process sees. It creates no CUDA context.
std::vector<std::string> visible_gpus();

/// Collective. Binds the calling thread to `device`, and connects the ranks' GPUs.
std::unique_ptr<Transport> make_nccl_transport(Channel& channel, c10::Device device);

/// The versions of CUDA and NCCL, or "none".
std::string nccl_version();

}  // namespace lockstep::detail
