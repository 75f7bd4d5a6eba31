#include "connections.h"

#include <random>

#include <lockstep/comm/control/messages.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kHandshake{5};
constexpr size_t kGreetingLimit = 64;

struct OutOfTime : std::runtime_error {
  OutOfTime() : std::runtime_error("timed out while the ranks were connecting") {}
};

Socket::Patience for_at_most(Seconds limit) {
  return [deadline = Clock::now() + limit] {
    if (Clock::now() > deadline) throw OutOfTime();
  };
}

// A connection from a port scanner, or from a rank of another job, sends no valid greeting.
std::optional<std::string> greeting_from(const Socket& socket, uint64_t token) {
  try {
    auto greeting = socket.receive(kGreetingLimit, for_at_most(kHandshake));
    if (greeting && greeting->starts_with(wire::pack(token))) return greeting->substr(sizeof token);
    return {};
  } catch (const OutOfTime&) {
    return {};
  }
}

void admit(Connections& connections, Socket socket) {
  const auto greeting = greeting_from(socket, connections.token);
  if (!greeting) return;
  int rank = 0;
  int size = 0;
  uint16_t port = 0;
  wire::unpack(*greeting, rank, size, port);
  if (size != connections.size || rank <= 0 || rank >= size || connections.streams.contains(rank)) {
    throw std::invalid_argument("a process came as rank " + std::to_string(rank) + " of " +
                                std::to_string(size) + ", which has no place in a job of " +
                                std::to_string(connections.size) +
                                ". Give every process the same size and its own rank.");
  }
  socket.send(wire::pack(connections.token), for_at_most(kHandshake));
  connections.udp_addresses[rank] = {.ip = socket.peer_address().ip, .port = port};
  connections.streams.emplace(rank, std::move(socket));
}

void host_ranks(Connections& connections, const Socket& listener, Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  while (std::ssize(connections.streams) < connections.size - 1) {
    if (auto socket = listener.accept(Seconds{0.1})) admit(connections, std::move(*socket));
    if (Clock::now() < deadline) continue;
    std::vector<int> absent;
    for (int rank = 1; rank < connections.size; ++rank) {
      if (!connections.streams.contains(rank)) absent.push_back(rank);
    }
    if (absent.empty()) break;
    throw std::runtime_error(from_rank(
        0, "timed out in init_process_group.\n  missing: " + launcher::name_ranks(absent) +
               "\nCheck that they started, and that their hosts can reach this one."));
  }
  std::vector<uint32_t> ips;
  std::vector<uint16_t> ports;
  for (const Address& udp : connections.udp_addresses) {
    ips.push_back(udp.ip);
    ports.push_back(udp.port);
  }
  const std::string directory = wire::pack(ips, ports);
  for (const auto& [rank, stream] : connections.streams)
    stream.send(directory, for_at_most(timeout));
}

// Rank 0's host may have several addresses, and only trying shows which of them we can reach.
Socket reach_rank_zero(const Connections& connections, const std::vector<uint32_t>& ips,
                       uint16_t port) {
  std::string tried;
  for (const uint32_t ip : ips) {
    const Address address{.ip = ip, .port = port};
    tried += " " + address.host();
    auto socket = Socket::connect(address, kHandshake);
    if (!socket) continue;
    socket->send(wire::pack(connections.token, connections.rank, connections.size,
                            connections.udp_addresses[connections.rank].port),
                 for_at_most(kHandshake));
    if (greeting_from(*socket, connections.token)) return std::move(*socket);
  }
  throw std::runtime_error(
      from_rank(connections.rank,
                "cannot reach rank 0 on port " + std::to_string(port) + " of" + tried +
                    ". Set LOCKSTEP_SOCKET_IFNAME to an interface that all hosts share, and let "
                    "TCP and UDP through between them."));
}

void join_rank_zero(Connections& connections, const std::string& invitation, Seconds timeout) {
  std::vector<uint32_t> ips;
  uint16_t port = 0;
  wire::unpack(invitation, connections.token, ips, port);
  Socket stream = reach_rank_zero(connections, ips, port);

  // Rank 0 knows who is absent, so it gets the time to say so first.
  const auto directory = stream.receive(SIZE_MAX, for_at_most(timeout + kHandshake));
  if (!directory)
    throw std::runtime_error(from_rank(connections.rank, "rank 0 ended during start-up."));
  std::vector<uint16_t> ports;
  wire::unpack(*directory, ips, ports);
  ips[0] = stream.peer_address().ip;
  for (int rank = 0; rank < connections.size; ++rank) {
    connections.udp_addresses[rank] = {.ip = ips[rank], .port = ports[rank]};
  }
  connections.streams.emplace(0, std::move(stream));
}

}  // namespace

Connections connect_ranks(const launcher::Launch& launch, const Introduction& introduce,
                          const std::string& interface, Seconds timeout) {
  Connections connections;
  connections.rank = launch.rank;
  connections.size = launch.size;
  connections.listen_ip = launch.one_host() ? Address::kLoopback : Address::kAny;
  connections.udp = Socket::datagram({.ip = connections.listen_ip});
  connections.udp_addresses.assign(launch.size, connections.udp.local_address());
  if (launch.rank != 0) {
    join_rank_zero(connections, introduce({}), timeout);
    return connections;
  }

  std::random_device entropy;
  connections.token = std::uniform_int_distribution<uint64_t>()(entropy);
  if (launch.size == 1) return connections;
  const auto ips =
      launch.one_host() ? std::vector{Address::kLoopback} : outside_addresses(interface);
  if (ips.empty()) {
    throw std::invalid_argument(
        "the job spans hosts, but rank 0 has no IPv4 address for the others to reach. Set "
        "LOCKSTEP_SOCKET_IFNAME to an interface that `ip address` lists.");
  }
  const Socket listener = Socket::listen({.ip = connections.listen_ip});
  introduce(wire::pack(connections.token, ips, listener.local_address().port));
  host_ranks(connections, listener, timeout);
  return connections;
}

}  // namespace lockstep::detail
