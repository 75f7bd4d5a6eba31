#include "socket.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {
namespace {

constexpr Seconds kNap{0.1};

struct Native {
  sockaddr_in address{};
  socklen_t size = sizeof address;

  Native() = default;
  explicit Native(Address from) {
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(from.ip);
    address.sin_port = htons(from.port);
  }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }
  Address plain() const {
    return {.ip = ntohl(address.sin_addr.s_addr), .port = ntohs(address.sin_port)};
  }
};

struct OutOfTime : std::runtime_error {
  OutOfTime() : std::runtime_error("timed out while the ranks were connecting") {}
};

[[noreturn]] void fail(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::string Address::host() const {
  std::array<char, INET_ADDRSTRLEN> text{};
  const Native native(*this);
  return inet_ntop(AF_INET, &native.address.sin_addr, text.data(), text.size());
}

Socket::Patience for_at_most(Seconds limit) {
  return [deadline = Clock::now() + limit] {
    if (Clock::now() > deadline) throw OutOfTime();
  };
}

Socket Socket::open(int type) {
  const int fd = socket(AF_INET, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) fail("cannot open a socket");
  return Socket(fd);
}

void Socket::bind(Address address) const {
  Native native(address);
  if (::bind(fd(), native.get(), native.size) != 0) {
    fail("cannot listen on " + address.host() + ":" + std::to_string(address.port));
  }
}

void Socket::send_promptly() const {
  const int on = 1;
  setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Socket Socket::listen(Address address) {
  Socket socket = open(SOCK_STREAM);
  const int on = 1;  // A restarted job takes its port back at once.
  setsockopt(socket.fd(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  socket.bind(address);
  if (::listen(socket.fd(), SOMAXCONN) != 0) fail("cannot listen on a socket");
  return socket;
}

Socket Socket::datagram(Address address) {
  Socket socket = open(SOCK_DGRAM);
  socket.bind(address);
  return socket;
}

std::optional<Socket> Socket::connect(Address address, Seconds timeout) {
  Socket socket = open(SOCK_STREAM);
  Native native(address);
  if (::connect(socket.fd(), native.get(), native.size) != 0 && errno != EINPROGRESS) return {};
  if (!socket.wait_for(POLLOUT, timeout)) return {};
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket.fd(), SOL_SOCKET, SO_ERROR, &error, &size) != 0 || error != 0) return {};
  socket.send_promptly();
  return socket;
}

std::optional<Socket> Socket::accept(Seconds timeout) const {
  if (!wait_for(POLLIN, timeout)) return {};
  Socket socket(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket.fd() < 0) {
    if (errno == EMFILE) fail("rank 0 needs one open file for each rank; raise `ulimit -n`");
    return {};
  }
  socket.send_promptly();
  return socket;
}

bool Socket::wait_for(short event, Seconds timeout) const {
  pollfd entry{.fd = fd(), .events = event, .revents = 0};
  return poll(&entry, 1, static_cast<int>(timeout.count() * 1000)) > 0;
}

bool Socket::send(std::string_view message, const Patience& patience) const {
  const std::string framed = wire::pack(message);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t sent = ::send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      rest.remove_prefix(sent);
    } else if (!would_block()) {
      return false;
    } else if (!wait_for(POLLOUT, kNap)) {
      patience();
    }
  }
  return true;
}

bool Socket::read(char* bytes, size_t size, const Patience& patience) const {
  for (size_t done = 0; done < size;) {
    const ssize_t received = recv(fd(), bytes + done, size - done, 0);
    if (received > 0) {
      done += received;
    } else if (received == 0 || !would_block()) {
      return false;
    } else if (!wait_for(POLLIN, kNap)) {
      patience();
    }
  }
  return true;
}

std::optional<std::string> Socket::receive(size_t limit, const Patience& patience) const {
  uint32_t size = 0;
  if (!read(reinterpret_cast<char*>(&size), sizeof size, patience) || size > limit) return {};
  std::string message(size, '\0');
  if (!read(message.data(), size, patience)) return {};
  return message;
}

std::optional<std::string> Socket::receive_greeting() const {
  constexpr size_t kLongest = 4096;
  try {
    return receive(kLongest, for_at_most(kHandshake));
  } catch (const OutOfTime&) {
    return {};
  }
}

void Socket::send_to(Address address, std::string_view message) const {
  Native native(address);
  sendto(fd(), message.data(), message.size(), MSG_NOSIGNAL, native.get(), native.size);
}

std::optional<std::string> Socket::receive_datagram() const {
  std::string message(size_t{1} << 16, '\0');
  const ssize_t size = recv(fd(), message.data(), message.size(), 0);
  if (size < 0) return {};
  message.resize(size);
  return message;
}

Seconds Socket::age_of_data() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::milliseconds(info.tcpi_last_data_recv);
}

Address Socket::local_address() const {
  Native native;
  getsockname(fd(), native.get(), &native.size);
  return native.plain();
}

Address Socket::peer_address() const {
  Native native;
  getpeername(fd(), native.get(), &native.size);
  return native.plain();
}

}  // namespace lockstep::detail
