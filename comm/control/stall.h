#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/progress.h>

namespace lockstep::detail {

/// What a rank that timed out has learnt about another, or about itself.
struct PeerStatus {
  /// Empty if the rank did not answer.
  std::optional<RankStatus> status;
  std::string last_seen;
};

struct FailureReport {
  /// The text of the exception on every rank.
  std::string summary;
  /// Printed once, below the summary.
  std::string details = {};
  bool bad_input = false;
};

struct Stall {
  /// False if the wait may go on: every late rank is alive and in a slow section, the last one has
  /// only just arrived, or this rank is done and waits for the others to finish.
  bool fatal = true;
  FailureReport report;
};

/// Works out which ranks hold up the collective that rank `self` has waited in for a whole timeout.
Stall explain_stall(int self, const std::vector<PeerStatus>& ranks, Seconds timeout);

/// One line for each group of ranks that are in the same place.
std::string describe_positions(const std::vector<PeerStatus>& ranks);

}  // namespace lockstep::detail
