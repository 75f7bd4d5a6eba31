#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/comm/control/socket.h>
#include <lockstep/launcher/launch.h>

namespace lockstep::detail {

/// One rank's sockets to the rest of the job.
struct Connections {
  int rank = 0;
  int size = 1;
  /// Random, and known only to the ranks of this job. Every packet from a stranger lacks it.
  uint64_t token = 0;
  /// A star: rank 0 has a stream to each other rank, and they have one to rank 0.
  std::map<int, Socket> streams;
  /// For questions and alarms between any two ranks, which must get through when rank 0 is stuck.
  Socket udp;
  std::vector<Address> udp_addresses;
  /// What to listen on: loopback, unless the job spans hosts.
  uint32_t listen_ip = Address::kLoopback;
};

/// Hands rank 0's argument to every rank, by some means that the launcher provides.
using Introduction = std::function<std::string(const std::string&)>;

/// Connects the ranks. `interface` names the network to use between hosts, or is empty.
Connections connect_ranks(const launcher::Launch& launch, const Introduction& introduce,
                          const std::string& interface, Seconds timeout);

}  // namespace lockstep::detail
