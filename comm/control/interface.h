#pragma once

#include <lockstep/comm/control/socket.h>
#include <lockstep/launcher/launch.h>

// A rank listens on one interface. These functions choose it.
namespace lockstep::detail {

struct Interface {
  std::string name = "lo";
  uint32_t ip = Address::kLoopback;

  bool is_loopback() const { return ip >> 24 == Address::kLoopback >> 24; }
};

/// Where rank 0 waits for the others. That is loopback if they are known to share its host.
/// Otherwise it is `wanted`, or if that is empty, the interface that MASTER_ADDR or the host's name
/// leads to, or else the first that is up. Throws std::invalid_argument if there is none.
Interface meeting_interface(const launcher::Launch& launch, const std::string& wanted);

/// `wanted`, or if that is empty, the interface on which a connected socket sends.
Interface interface_of(const Socket& stream, const std::string& wanted);

/// The address that stands for MASTER_ADDR. Rank 0 always finds one. On another host there is none
/// while the name is unknown.
std::optional<uint32_t> master_address(const launcher::Launch& launch, const std::string& wanted);

}  // namespace lockstep::detail
