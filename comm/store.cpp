#include "store.h"

#include <fmt/format.h>

#include <lockstep/comm/control/introduction.h>

namespace lockstep::detail {
namespace {

c10d::TCPStoreOptions store_options(int port, Seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.waitWorkers = false;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  return options;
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
  return c10::make_intrusive<c10d::TCPStore>(host, store_options(port, timeout));
}

Introduction introduce_by_store(const launcher::Launch& launch, Seconds timeout) {
  return [launch, timeout](const std::string& invitation) {
    try {
      const Store store = connect_to_store(launch.store_host, launch.store_port, timeout);
      // A launcher's store outlives attempts and groups, and each needs a key of its own.
      const std::string prefix = "lockstep/" + launch.attempt;
      const int64_t group = store->add(fmt::format("{}/groups of {}", prefix, launch.rank), 1);
      const std::string key = fmt::format("{}/{}", prefix, group);
      if (launch.rank == 0) store->Store::set(key, invitation);
      return store->get_to_str(key);
    } catch (const c10::DistError&) {
      throw missing_rank_zero(launch);
    }
  };
}

}  // namespace lockstep::detail
