#pragma once

#include <lockstep/comm/control/alarm.h>
#include <lockstep/comm/control/connections.h>
#include <lockstep/comm/control/exchange.h>

namespace lockstep::detail {

/// The exchange over TCP: every rank writes to rank 0, which writes back to all.
class TcpExchange final : public Exchange {
 public:
  TcpExchange(const Connections& connections, const Alarm& alarm)
      : connections_(connections), alarm_(alarm) {}

  Round all_gather(std::string_view message) override;

 private:
  Round collect(std::string_view own_message) const;
  void send(int rank, std::string_view message) const;
  std::string receive(int rank) const;
  [[noreturn]] void await_alarm() const;

  const Connections& connections_;
  const Alarm& alarm_;
};

}  // namespace lockstep::detail
