#include "tcp_exchange.h"

#include <poll.h>

#include <thread>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {
namespace {

// Ranks nearly always say the same, so sending each distinct message once keeps rank 0's traffic
// linear in the number of ranks.
std::string compress(const Exchange::Round& round) {
  std::map<std::string_view, uint16_t> known;
  std::vector<std::string_view> distinct;
  std::vector<uint16_t> choices;
  for (const std::string& message : round.messages) {
    const auto [entry, is_new] = known.emplace(message, static_cast<uint16_t>(distinct.size()));
    if (is_new) distinct.push_back(message);
    choices.push_back(entry->second);
  }
  return wire::pack(distinct, choices);
}

Exchange::Round expand(const std::string& reply) {
  Exchange::Round round;
  std::vector<std::string_view> distinct;
  std::vector<uint16_t> choices;
  wire::unpack(reply, distinct, choices);
  for (const uint16_t choice : choices) round.messages.emplace_back(distinct.at(choice));
  return round;
}

}  // namespace

Exchange::Round TcpExchange::all_gather(std::string_view message) {
  if (connections_.rank != 0) {
    send(0, message);
    return expand(receive(0));
  }
  Round round = collect(message);
  const std::string reply = compress(round);
  for (int rank = 1; rank < connections_.size; ++rank) send(rank, reply);
  return round;
}

Exchange::Round TcpExchange::collect(std::string_view own_message) const {
  Round round;
  const auto arrived = Clock::now();
  round.messages.emplace_back(own_message);
  for (int rank = 1; rank < connections_.size; ++rank) {
    // The last rank that we have to wait for is the last to arrive.
    pollfd entry{.fd = connections_.streams.at(rank).fd(), .events = POLLIN, .revents = 0};
    if (poll(&entry, 1, 0) == 0) round.last_to_arrive = rank;
    round.messages.push_back(receive(rank));
  }
  // If this rank was the last, rank 1's wait stands for that of the others.
  if (round.last_to_arrive != 0) {
    round.wait = Clock::now() - arrived;
  } else if (connections_.size > 1) {
    round.wait = connections_.streams.at(1).age_of_data();
  }
  return round;
}

void TcpExchange::send(int rank, std::string_view message) const {
  if (!connections_.streams.at(rank).send(message, [this] { alarm_.check(); })) await_alarm();
}

std::string TcpExchange::receive(int rank) const {
  auto message = connections_.streams.at(rank).receive(SIZE_MAX, [this] { alarm_.check(); });
  if (!message) await_alarm();
  return std::move(*message);
}

// The watchdog sees the broken stream too, and it is the one that knows what to report.
void TcpExchange::await_alarm() const {
  while (true) {
    alarm_.check();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace lockstep::detail
