#include "interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <memory>
#include <stdexcept>
#include <system_error>

#include <lockstep/launcher/host.h>

namespace lockstep::detail {
namespace {

uint32_t ip_of(const sockaddr* address) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
}

// The first interface that has the flag and an IPv4 address, and passes the test.
std::optional<Interface> find_interface(const std::function<bool(const Interface&)>& test,
                                        unsigned flag = IFF_UP) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    Interface interface{entry->ifa_name, ip_of(entry->ifa_addr)};
    if ((entry->ifa_flags & flag) != 0 && test(interface)) return interface;
  }
  return {};
}

std::optional<uint32_t> resolve(const std::string& host) {
  addrinfo hints{};
  hints.ai_family = AF_INET;
  addrinfo* list = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), nullptr, &hints, &list) != 0) return {};
  const uint32_t ip = ip_of(list->ai_addr);
  freeaddrinfo(list);
  return ip;
}

std::optional<Interface> outside_interface_at(std::optional<uint32_t> ip) {
  return find_interface(
      [&](const Interface& each) { return each.ip == ip && !each.is_loopback(); });
}

Interface interface_named(const std::string& name) {
  if (auto found = find_interface([&](const Interface& each) { return each.name == name; }))
    return *found;
  throw std::invalid_argument("LOCKSTEP_SOCKET_IFNAME is \"" + name + "\", but " +
                              launcher::host_name() +
                              " has no such interface that is up and has an IPv4 address. Name one "
                              "that `ip address` lists.");
}

}  // namespace

Interface meeting_interface(const launcher::Launch& launch, const std::string& wanted) {
  if (launch.one_host()) return {};
  if (!wanted.empty()) return interface_named(wanted);
  for (const std::string& host : {launch.store_host, launcher::host_name()}) {
    if (auto found = outside_interface_at(resolve(host))) return *found;
  }
  const auto leads_outside = [](const Interface& each) { return !each.is_loopback(); };
  if (auto found = find_interface(leads_outside, IFF_RUNNING)) return *found;
  if (!launch.knows_hosts) return {};
  throw std::invalid_argument(
      "the job spans hosts, but rank 0 has no IPv4 address for the others to reach. Set "
      "LOCKSTEP_SOCKET_IFNAME to an interface that `ip address` lists.");
}

Interface interface_of(const Socket& stream, const std::string& wanted) {
  if (!wanted.empty()) return interface_named(wanted);
  const uint32_t ip = stream.local_address().ip;
  return find_interface([&](const Interface& each) { return each.ip == ip; }).value();
}

std::optional<uint32_t> master_address(const launcher::Launch& launch, const std::string& wanted) {
  if (launch.one_host()) return Address::kLoopback;
  // The other hosts know of nothing but MASTER_ADDR, so that comes before `wanted`.
  const std::optional<uint32_t> named = resolve(launch.store_host);
  if (outside_interface_at(named)) return named;
  // Debian gives a host's own name an address of loopback, which is not what the others dial.
  const bool is_here = launch.rank == 0 || (named && Interface{.ip = *named}.is_loopback());
  return is_here ? meeting_interface(launch, wanted).ip : named;
}

}  // namespace lockstep::detail
