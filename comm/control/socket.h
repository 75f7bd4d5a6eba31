#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/comm/control/fork.h>

namespace lockstep::detail {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// How long the other end of a new connection has for its first answer.
inline constexpr Seconds kHandshake{5};

/// An IPv4 address and port, in host byte order.
struct Address {
  static constexpr uint32_t kLoopback = 0x7f000001;

  uint32_t ip = kLoopback;
  uint16_t port = 0;

  std::string host() const;
};

/// Owns a non-blocking socket. Failures to set one up throw std::system_error. A forked child
/// closes its copy, so that the other end sees at once when this process dies.
class Socket {
 public:
  /// Called every 100 ms or so while a transfer waits. It throws to give up.
  using Patience = std::function<void()>;

  Socket() = default;

  static Socket listen(Address address);
  static Socket datagram(Address address);
  static std::optional<Socket> connect(Address address, Seconds timeout);
  std::optional<Socket> accept(Seconds timeout) const;

  /// Sends or receives one whole message on a stream. Fails if the other end has gone.
  bool send(std::string_view message, const Patience& patience) const;
  std::optional<std::string> receive(size_t limit, const Patience& patience) const;
  /// The first message of a connection. There is none if it is long or late, as a port scanner's
  /// is.
  std::optional<std::string> receive_greeting() const;

  /// Sends a datagram, or takes one that is waiting. Neither blocks.
  void send_to(Address address, std::string_view message) const;
  std::optional<std::string> receive_datagram() const;

  /// How long ago the latest bytes of a stream arrived, to within a few milliseconds.
  Seconds age_of_data() const;

  Address local_address() const;
  Address peer_address() const;
  int fd() const { return file_ ? file_->fd() : -1; }
  int release() { return file_ ? file_->release() : -1; }

 private:
  explicit Socket(int fd) : file_(std::make_unique<UninheritedFile>(fd)) {}
  static Socket open(int type);
  void bind(Address address) const;
  void send_promptly() const;
  bool wait_for(short event, Seconds timeout) const;
  bool read(char* bytes, size_t size, const Patience& patience) const;

  std::unique_ptr<UninheritedFile> file_;
};

/// Gives up on a transfer during start-up, with std::runtime_error.
Socket::Patience for_at_most(Seconds limit);

}  // namespace lockstep::detail
