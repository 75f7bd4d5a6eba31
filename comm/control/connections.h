#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/comm/control/interface.h>

namespace lockstep::detail {

/// One rank's sockets to the rest of the job.
struct Connections {
  int rank = 0;
  int size = 1;
  /// Random, and told only to the ranks that rank 0 has admitted. A stranger's packets lack it.
  uint64_t token = 0;
  /// A star: rank 0 has a stream to each other rank, and they have one to rank 0.
  std::map<int, Socket> streams;
  /// For questions and alarms between any two ranks, which must get through when rank 0 is stuck.
  Socket udp;
  std::vector<Address> udp_addresses;
  /// The one that this rank listens on: loopback, unless the job spans hosts.
  Interface interface;
};

/// A number that nobody can guess.
uint64_t random_number();

/// Hands rank 0's argument to every rank, by some means that the launcher provides. Strangers may
/// be able to read it.
using Introduction = std::function<std::string(const std::string&)>;

/// Connects the ranks. `interface` names the network to use between hosts, or is empty.
Connections connect_ranks(const launcher::Launch& launch, const Introduction& introduce,
                          const std::string& interface, Seconds timeout);

}  // namespace lockstep::detail
