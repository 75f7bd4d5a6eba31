#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/socket.h>

namespace lockstep::detail {

/// Finds a rank that keeps this one waiting, collective after collective.
class StragglerDetector {
 public:
  StragglerDetector(int rank, int size) : rank_(rank), blame_(size), named_(size) {}

  /// Notes one wait. Returns a line for the log when a rank proves to be a straggler, once for
  /// each.
  std::optional<std::string> note(int last, Seconds waited, Clock::time_point now);

 private:
  int rank_;
  std::vector<double> blame_;
  std::vector<bool> named_;
  int waits_ = 0;
  Seconds waited_{0};
  Seconds window_{2};
  Clock::time_point since_;
};

}  // namespace lockstep::detail
