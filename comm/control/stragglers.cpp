#include "stragglers.h"

#include <algorithm>

namespace lockstep::detail {
namespace {

// Somebody is always last. It matters when the same rank is, in nine of ten real waits, and they
// add up to a tenth of the time.
constexpr Seconds kRealWait{0.002};
constexpr int kWindow = 30;

}  // namespace

std::optional<std::string> Stragglers::note(int last, Seconds waited, Clock::time_point now) {
  if (waited < kRealWait) return {};
  if (waits_ == 0) since_ = now - std::chrono::duration_cast<Clock::duration>(waited);
  ++waits_for_[last];
  waited_ += waited;
  if (++waits_ < kWindow) return {};

  const int percent = static_cast<int>(100 * waited_ / (now - since_));
  const bool straggles = waits_for_[last] * 10 >= kWindow * 9 && percent >= 10 && !named_[last];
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
