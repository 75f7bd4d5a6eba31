#include "stall.h"

#include <map>
#include <sstream>

#include <lockstep/launcher/placement.h>

namespace lockstep::detail {
namespace {

std::string where(const PeerStatus& rank) {
  if (!rank.status) return "no answer; last seen in " + rank.last_seen;
  const RankStatus& status = *rank.status;
  return (status.waiting ? "waiting in #" : "in its own code, after #") +
         std::to_string(status.sequence) + " " + status.call +
         (status.line.empty() ? "" : ", now at " + status.line);
}

}  // namespace

std::string describe_positions(const std::vector<PeerStatus>& ranks) {
  std::map<std::string, std::vector<int>> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) places[where(ranks[rank])].push_back(rank);
  std::string text;
  for (const auto& [place, present] : places) {
    text += "  " + launcher::name_ranks(present) + ": " + place + "\n";
  }
  return text;
}

Stall explain_stall(int self, const std::vector<PeerStatus>& ranks, Seconds timeout) {
  const RankStatus own = ranks[self].status.value_or(RankStatus{});
  // A rank that is done waits for the others to finish their own work, however long that takes.
  const bool done = own.call == kLeave;
  std::vector<int> late;
  std::vector<int> slow;
  std::vector<int> just_arrived;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& status = ranks[rank].status;
    if (status && status->just_arrived) just_arrived.push_back(rank);
    if (status && (status->waiting || status->sequence >= own.sequence)) continue;
    (status && (status->in_slow_section || done) ? slow : late).push_back(rank);
  }
  if (late.empty() && (!slow.empty() || done)) {
    const std::string names = slow.empty() ? "the other ranks" : launcher::name_ranks(slow);
    return {false,
            {.summary = "still waiting in " + own.call + " for " + names +
                        (done ? " to finish." : " to leave a slow section.")}};
  }
  // The exchange itself has hardly begun. If it stalls, those ranks will time out in their turn.
  if (late.empty() && !just_arrived.empty()) {
    return {false,
            {.summary = "still waiting in " + own.call + ", which " +
                        launcher::name_ranks(just_arrived) + " reached only now."}};
  }

  std::ostringstream summary;
  summary << "timed out after " << timeout.count() << " s in " << own.call;
  if (late.empty()) {
    return {
        .report = {
            .summary = summary.str() + ", although every rank has arrived.",
            .details =
                "  missing: nobody\n" + describe_positions(ranks) +
                "The transport or a device has stalled. Run `trainer doctor` the same way; with "
                "NCCL, try NCCL_DEBUG=INFO, then NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1."}};
  }
  const std::string names = launcher::name_ranks(late);
  return {.report = {
              .summary = summary.str() + ", waiting for " + names + ".",
              .details =
                  "  missing: " + names + "\n" + describe_positions(ranks) +
                  "A rank that gives no answer is stopped or cut off. If a rank is only slow, put "
                  "that work in a group.slow_section(), or raise LOCKSTEP_TIMEOUT_S."}};
}

}  // namespace lockstep::detail
