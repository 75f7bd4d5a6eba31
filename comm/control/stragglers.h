#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/socket.h>

namespace lockstep::detail {

/// Finds a rank that keeps this one waiting, collective after collective.
class Stragglers {
 public:
  explicit Stragglers(int size) : waits_for_(size), named_(size) {}

  /// Notes one wait. Returns a line for the log when `last` proves to be a straggler, once a rank.
  std::optional<std::string> note(int last, Seconds waited, Clock::time_point now);

 private:
  std::vector<int> waits_for_;
  std::vector<bool> named_;
  int waits_ = 0;
  Seconds waited_{0};
  Clock::time_point since_;
};

}  // namespace lockstep::detail
