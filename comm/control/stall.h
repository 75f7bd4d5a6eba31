#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/progress.h>

namespace lockstep::detail {

/// What a rank that timed out has learnt about another, or about itself.
struct Sighting {
  /// Empty if the rank did not answer.
  std::optional<Status> status;
  std::string last_seen;
};

struct Report {
  /// The text of the exception on every rank.
  std::string summary;
  /// Printed once, below the summary.
  std::string details = {};
  bool bad_input = false;
};

/// Works out who holds up the collective that rank `self` waits in. Empty if the wait is in order:
/// every late rank is alive and has an excuse.
std::optional<Report> explain_stall(int self, const std::vector<Sighting>& ranks, Seconds timeout);

/// One line for each group of ranks that are in the same place.
std::string whereabouts(const std::vector<Sighting>& ranks);

}  // namespace lockstep::detail
