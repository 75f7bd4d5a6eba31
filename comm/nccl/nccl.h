#pragma once

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

bool built_with_nccl();

/// The UUIDs of the GPUs that this process sees. It creates no CUDA context. Throws
/// std::invalid_argument if there are some, and this build cannot use NCCL safely.
std::vector<std::string> visible_gpus();

/// Such as "0000:3b:00.0", as sysfs writes it.
std::string pci_address(int gpu);

/// Collective. Binds the calling thread to `device`, and connects the ranks' GPUs.
std::unique_ptr<Transport> make_nccl_transport(ControlChannel& channel, c10::Device device);

/// The versions of CUDA and NCCL, or "none".
std::string nccl_version();

}  // namespace lockstep::detail
