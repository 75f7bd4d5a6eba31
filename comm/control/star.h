#pragma once

#include <lockstep/comm/control/alarm.h>
#include <lockstep/comm/control/exchange.h>
#include <lockstep/comm/control/links.h>

namespace lockstep::detail {

/// The exchange over TCP: every rank writes to rank 0, which writes back to all.
class Star final : public Exchange {
 public:
  Star(const Links& links, const Alarm& alarm) : links_(links), alarm_(alarm) {}

  Round all_gather(std::string_view message) override;

 private:
  Round collect(std::string_view own_message) const;
  void send(int rank, std::string_view message) const;
  std::string receive(int rank) const;
  [[noreturn]] void await_alarm() const;

  const Links& links_;
  const Alarm& alarm_;
};

}  // namespace lockstep::detail
