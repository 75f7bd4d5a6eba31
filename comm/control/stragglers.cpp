#include "stragglers.h"

#include <algorithm>

namespace lockstep::detail {
namespace {

// Somebody is always last. It matters when the same rank is, in nine of ten real waits, and they
// add up to a fifth of the time, for some seconds.
constexpr Seconds kRealWait{0.002};
constexpr int kFewestWaits = 30;
constexpr Seconds kShortestWindow{2};

}  // namespace

std::optional<std::string> Stragglers::note(int last, Seconds waited, Clock::time_point now) {
  if (waited < kRealWait) return {};
  if (waits_ == 0) since_ = now - std::chrono::duration_cast<Clock::duration>(waited);
  ++waits_for_[last];
  waited_ += waited;
  if (++waits_ < kFewestWaits || now - since_ < kShortestWindow) return {};

  const int percent = static_cast<int>(100 * waited_ / (now - since_));
  const bool straggles = waits_for_[last] * 10 >= waits_ * 9 && percent >= 20 && !named_[last];
  std::ranges::fill(waits_for_, 0);
  waits_ = 0;
  waited_ = {};
  if (!straggles) return {};
  named_[last] = true;
  return "rank " + std::to_string(last) + " is nearly always last, and this rank spends " +
         std::to_string(percent) +
         "% of its time waiting for it. Check its device, its cores and its data.";
}

}  // namespace lockstep::detail
