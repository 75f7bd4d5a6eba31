#include "introduction.h"

#include <memory>
#include <system_error>
#include <thread>

#include <lockstep/comm/control/messages.h>

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;

void hand_out(const std::stop_token& stop, const Socket& listener, const std::string& attempt,
              const std::string& invitation) {
  try {
    while (!stop.stop_requested()) {
      const auto socket = listener.accept(10ms);
      if (socket && socket->receive_greeting() == attempt)
        socket->send(invitation, for_at_most(kHandshake));
    }
  } catch (const std::exception& error) {
    print_lines(from_rank(0, error.what()));
  }
}

Socket listen_as_master(const launcher::Launch& launch, const std::string& interface) {
  const uint32_t ip = master_address(launch, interface).value();
  try {
    return Socket::listen({ip, static_cast<uint16_t>(launch.store_port)});
  } catch (const std::system_error& error) {
    throw std::invalid_argument(std::string(error.what()) + ". Set MASTER_PORT to a free port.");
  }
}

// Rank 0 may start later than this rank, and so may its name.
std::string ask_master(const launcher::Launch& launch, const std::string& interface,
                       Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  std::optional<uint32_t> ip;
  for (Seconds pause = 5ms; Clock::now() < deadline; pause = std::min<Seconds>(1.1 * pause, 1s)) {
    if (!ip) ip = master_address(launch, interface);
    const auto socket =
        ip ? Socket::connect({*ip, static_cast<uint16_t>(launch.store_port)}, kHandshake)
           : std::nullopt;
    if (socket && socket->send(launch.attempt, for_at_most(kHandshake))) {
      // While nobody listens on a port of this host, TCP can connect a socket to itself.
      const auto answer = socket->receive_greeting();
      if (answer && answer != launch.attempt) return *answer;
    }
    std::this_thread::sleep_for(pause);
  }
  throw missing_rank_zero(launch);
}

}  // namespace

Introduction introduce_directly(const launcher::Launch& launch, const std::string& interface,
                                Seconds timeout) {
  return [=, server = std::make_shared<std::jthread>()](const std::string& invitation) {
    if (launch.store_host.empty() || launch.store_port <= 0 || launch.store_port > 65535) {
      throw std::invalid_argument(
          std::string(name(launch.launcher)) + " started " + std::to_string(launch.size) +
          " ranks, but they have no way to find each other. Set MASTER_ADDR to rank 0's host and "
          "MASTER_PORT to a free port, or start the job with lockstep-run.");
    }
    if (launch.rank != 0) return ask_master(launch, interface, timeout);
    *server =
        std::jthread(hand_out, listen_as_master(launch, interface), launch.attempt, invitation);
    return invitation;
  };
}

std::runtime_error missing_rank_zero(const launcher::Launch& launch) {
  return std::runtime_error(from_rank(
      launch.rank, "timed out in init_process_group, at " + launch.store_host + ":" +
                       std::to_string(launch.store_port) +
                       ".\n  missing: rank 0\nCheck that it started, and that MASTER_ADDR and "
                       "MASTER_PORT lead to it."));
}

}  // namespace lockstep::detail
