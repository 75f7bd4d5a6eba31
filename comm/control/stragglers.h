#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/socket.h>

namespace lockstep::detail {

/// Finds a rank that keeps the others waiting, collective after collective. Rank 0 is the only
/// judge, and it counts the waits for itself too.
class StragglerDetector {
 public:
  StragglerDetector(int rank, int size) : judges_(rank == 0), blame_(size) {}

  /// Notes one wait. Returns a line for the log when a rank proves to be a straggler, and
  /// nothing from then on.
  std::optional<std::string> note(int last, Seconds waited, Clock::time_point now);

 private:
  bool judges_;
  std::vector<double> blame_;
  /// The rank that held the others up in the window before this one.
  std::optional<int> suspect_;
  int waits_ = 0;
  Seconds waited_{0};
  Seconds window_{2};
  Clock::time_point since_;
};

}  // namespace lockstep::detail
