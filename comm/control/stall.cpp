#include "stall.h"

#include <map>
#include <sstream>

#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

std::string where(const Sighting& rank) {
  if (!rank.status) return "no answer; last seen in " + rank.last_seen;
  const Status& status = *rank.status;
  return (status.waiting ? "waiting in #" : "in its own code, after #") +
         std::to_string(status.sequence) + " " + status.call;
}

}  // namespace

std::string whereabouts(const std::vector<Sighting>& ranks) {
  std::map<std::string, std::vector<int>> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) places[where(ranks[rank])].push_back(rank);
  std::string text;
  for (const auto& [place, present] : places) {
    text += "  " + launcher::name_ranks(present) + ": " + place + "\n";
  }
  return text;
}

std::optional<Report> explain_stall(int self, const std::vector<Sighting>& ranks, Seconds timeout) {
  const Status own = ranks[self].status.value_or(Status{});
  // A rank that is done waits for the others to finish their own work, however long that takes.
  const bool done = own.call == kLeave;
  std::vector<int> late;
  bool somebody_is_excused = false;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& status = ranks[rank].status;
    if (status && (status->waiting || status->sequence >= own.sequence)) continue;
    if (status && (status->excused || done)) {
      somebody_is_excused = true;
    } else {
      late.push_back(rank);
    }
  }
  if (late.empty() && (somebody_is_excused || done)) return {};

  std::ostringstream summary;
  summary << "timed out after " << timeout.count() << " s in " << own.call;
  if (late.empty()) {
    return Report{
        .summary = summary.str() + ", although every rank has arrived.",
        .details = "  missing: nobody\n" + whereabouts(ranks) +
                   "The transport or a device has stalled. Run `trainer doctor` the same way; with "
                   "NCCL, try NCCL_DEBUG=INFO, then NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1."};
  }
  const std::string names = launcher::name_ranks(late);
  return Report{
      .summary = summary.str() + ", waiting for " + names + ".",
      .details = "  missing: " + names + "\n" + whereabouts(ranks) +
                 "A rank that gives no answer is stopped or cut off. If a rank is only slow, put "
                 "that work in a group.slow_section(), or raise LOCKSTEP_TIMEOUT_S."};
}

}  // namespace lockstep::detail
