#include "connections.h"

#include <algorithm>
#include <random>

#include <lockstep/comm/control/messages.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kTimeToConnect{20};

void admit(Connections& connections, Socket socket, uint64_t ticket) {
  // A port scanner has no ticket, and a rank of another job has the wrong one.
  const auto greeting = socket.receive_greeting();
  if (!greeting || !greeting->starts_with(wire::pack(ticket))) return;
  int rank = 0;
  int size = 0;
  wire::unpack(*greeting, ticket, rank, size);
  if (size != connections.size || rank <= 0 || rank >= size || connections.streams.contains(rank)) {
    throw std::invalid_argument("a process came as rank " + std::to_string(rank) + " of " +
                                std::to_string(size) + ", which has no place in a job of " +
                                std::to_string(connections.size) +
                                ". Give every process the same size and its own rank.");
  }
  connections.streams.emplace(rank, std::move(socket));
}

// The invitation may lie in torchrun's store, which anybody can read. Its ticket only tells this
// job's ranks from another's, and is worth nothing once they have all come and the listener is
// closed.
void admit_all(Connections& connections, const Introduction& introduce, Seconds timeout) {
  const Socket listener = Socket::listen({.ip = connections.interface.ip});
  const Address address = listener.local_address();
  const uint64_t ticket = random_number();
  introduce(wire::pack(ticket, address.ip, address.port));
  const auto deadline = Clock::now() + timeout;
  while (std::ssize(connections.streams) < connections.size - 1) {
    if (auto socket = listener.accept(Seconds{0.1})) admit(connections, std::move(*socket), ticket);
    if (Clock::now() < deadline) continue;
    std::vector<int> absent;
    for (int rank = 1; rank < connections.size; ++rank) {
      if (!connections.streams.contains(rank)) absent.push_back(rank);
    }
    if (absent.empty()) break;
    throw std::runtime_error(from_rank(
        0, "timed out in init_process_group.\n  missing: " + launcher::name_ranks(absent) +
               "\nCheck that they started, and that they can reach this host at " + address.host() +
               ". If they cannot, set MASTER_ADDR or LOCKSTEP_SOCKET_IFNAME."));
  }
}

std::string receive_from(const Connections& connections, int rank, Seconds timeout) {
  if (auto message = connections.streams.at(rank).receive(SIZE_MAX, for_at_most(timeout)))
    return *message;
  throw std::runtime_error(
      from_rank(connections.rank, "rank " + std::to_string(rank) + " ended during start-up."));
}

// Opens the socket for datagrams, and returns its address for the directory of all ranks.
std::string open_udp(Connections& connections) {
  connections.udp = Socket::datagram({.ip = connections.interface.ip});
  const Address address = connections.udp.local_address();
  return wire::pack(address.ip, address.port);
}

// Both of these return the directory.

std::vector<std::string> host_ranks(Connections& connections, const Introduction& introduce,
                                    Seconds timeout) {
  if (connections.size > 1) admit_all(connections, introduce, timeout);
  const auto tell_all = [&](const std::string& message) {
    for (const auto& [rank, stream] : connections.streams)
      stream.send(message, for_at_most(timeout));
  };
  // Not every launcher says whether the job spans hosts. The ranks' addresses do.
  const bool one_host = std::ranges::all_of(connections.streams, [&](const auto& entry) {
    return entry.second.peer_address().ip == connections.interface.ip;
  });
  if (one_host) connections.interface = {};
  connections.token = random_number();
  tell_all(wire::pack(connections.token, one_host));
  std::vector directory{open_udp(connections)};
  for (int rank = 1; rank < connections.size; ++rank)
    directory.push_back(receive_from(connections, rank, timeout));
  tell_all(wire::pack(directory));
  return directory;
}

std::vector<std::string> join_rank_zero(Connections& connections, const std::string& invitation,
                                        const std::string& interface, Seconds timeout) {
  uint64_t ticket = 0;
  Address address;
  wire::unpack(invitation, ticket, address.ip, address.port);
  auto socket = Socket::connect(address, std::min(timeout, kTimeToConnect));
  if (!socket) {
    throw std::runtime_error(from_rank(
        connections.rank,
        "cannot reach rank 0 at " + address.host() + ":" + std::to_string(address.port) +
            ". Set LOCKSTEP_SOCKET_IFNAME to an interface that all hosts share, and let TCP and "
            "UDP through between them."));
  }
  const Socket& stream = connections.streams.emplace(0, std::move(*socket)).first->second;
  stream.send(wire::pack(ticket, connections.rank, connections.size), for_at_most(kHandshake));

  bool one_host = false;
  // Rank 0 knows who is absent, so it gets the time to say so first.
  wire::unpack(receive_from(connections, 0, timeout + kHandshake), connections.token, one_host);
  if (!one_host) connections.interface = interface_of(stream, interface);
  stream.send(open_udp(connections), for_at_most(timeout));
  std::vector<std::string> directory;
  wire::unpack(receive_from(connections, 0, timeout + kHandshake), directory);
  return directory;
}

}  // namespace

uint64_t random_number() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

Connections connect_ranks(const launcher::Launch& launch, const Introduction& introduce,
                          const std::string& interface, Seconds timeout) {
  Connections connections;
  connections.rank = launch.rank;
  connections.size = launch.size;
  if (launch.rank == 0) connections.interface = meeting_interface(launch, interface);
  for (const std::string& entry :
       launch.rank == 0 ? host_ranks(connections, introduce, timeout)
                        : join_rank_zero(connections, introduce({}), interface, timeout)) {
    Address& address = connections.udp_addresses.emplace_back();
    wire::unpack(entry, address.ip, address.port);
  }
  return connections;
}

}  // namespace lockstep::detail
