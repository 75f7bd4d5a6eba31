#include "store.h"

#include <system_error>
#include <thread>

#include <fmt/format.h>

#include <lockstep/comm/control/messages.h>

namespace lockstep::detail {
namespace {

c10d::TCPStoreOptions store_options(int port, Seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.waitWorkers = false;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  return options;
}

Store open_store(const launcher::Launch& launch, const std::string& interface, Seconds timeout) {
  if (launch.store_host.empty() || launch.store_port <= 0 || launch.store_port > 65535) {
    throw std::invalid_argument(fmt::format(
        "{} started {} ranks, but they have no way to find each other. Set MASTER_ADDR to rank "
        "0's host and MASTER_PORT to a free port, or start the job with lockstep-run.",
        name(launch.launcher), launch.size));
  }
  if (launch.launcher_owns_store) {
    return connect_to_store(launch.store_host, launch.store_port, timeout);
  }
  const std::optional<uint32_t> here = own_store_address(launch, interface);
  if (launch.rank != 0) {
    const std::string host = here ? Address{.ip = *here}.host() : launch.store_host;
    return connect_to_store(host, launch.store_port, timeout);
  }
  try {
    return serve_store({.ip = here.value(), .port = static_cast<uint16_t>(launch.store_port)},
                       timeout);
  } catch (const std::system_error& error) {
    throw std::invalid_argument(fmt::format("{}. Set MASTER_PORT to a free port.", error.what()));
  }
}

}  // namespace

Store serve_store(Address address, Seconds timeout) {
  // Left to itself, the store would listen on every interface.
  Socket socket = Socket::listen(address);
  auto options = store_options(socket.local_address().port, timeout);
  options.isServer = true;
  options.masterListenFd = socket.release();
  return c10::make_intrusive<c10d::TCPStore>(address.host(), options);
}

Store connect_to_store(const std::string& host, int port, Seconds timeout) {
  // The store's client backs off by half a second or more when it comes before its server.
  const auto deadline = Clock::now() + timeout;
  while (host == Address{}.host() && Clock::now() < deadline &&
         !Socket::connect({.port = static_cast<uint16_t>(port)}, timeout)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  const Seconds left = std::max<Seconds>(deadline - Clock::now(), Seconds{1});
  return c10::make_intrusive<c10d::TCPStore>(host, store_options(port, left));
}

Introduction introduce_by_store(const launcher::Launch& launch, const std::string& interface,
                                Seconds timeout) {
  return [launch, interface, timeout, store = Store()](const std::string& invitation) mutable {
    try {
      store = open_store(launch, interface, timeout);
      // A launcher's store outlives attempts and groups, and each needs a key of its own.
      const std::string prefix = "lockstep/" + launch.attempt;
      const int64_t group = store->add(fmt::format("{}/groups of {}", prefix, launch.rank), 1);
      const std::string key = fmt::format("{}/{}", prefix, group);
      if (launch.rank == 0) store->Store::set(key, invitation);
      return store->get_to_str(key);
    } catch (const c10::DistError&) {
      throw std::runtime_error(from_rank(
          launch.rank,
          fmt::format("timed out in init_process_group, at {}:{}.\n  missing: rank 0\nCheck that "
                      "it started, and that MASTER_ADDR and MASTER_PORT lead to it.",
                      launch.store_host, launch.store_port)));
    }
  };
}

}  // namespace lockstep::detail
