#include "stragglers.h"

#include <algorithm>
#include <numeric>

namespace lockstep::detail {
namespace {

// Some rank is always last. It is reported only if waits of more than kRealWait add up to a fifth
// of two windows in a row, and most of them were for that rank. Waits are weighted by their length,
// so that the short ones of a busy host do not hide it. The weight is capped, so that one long save
// does not make its rank a straggler.
constexpr Seconds kRealWait{0.002};
constexpr Seconds kMostBlame{0.05};
constexpr int kFewestWaits = 30;
// Each window is longer than the last, so that in a long run a slow moment does not count.
constexpr Seconds kLongestWindow{120};

}  // namespace

std::optional<std::string> StragglerDetector::note(int last, Seconds waited,
                                                   Clock::time_point now) {
  if (!judges_ || waited < kRealWait) return {};
  if (waits_ == 0) since_ = now - std::chrono::duration_cast<Clock::duration>(waited);
  blame_[last] += std::min(waited, kMostBlame).count();
  waited_ += waited;
  if (++waits_ < kFewestWaits || now - since_ < window_) return {};
  window_ = std::min(2 * window_, kLongestWindow);

  const int percent = static_cast<int>(100 * waited_ / (now - since_));
  const int worst = static_cast<int>(std::ranges::max_element(blame_) - blame_.begin());
  const double share = blame_[worst] / std::reduce(blame_.begin(), blame_.end());
  const bool straggles = share >= 0.85 && percent >= 20;
  const bool again = straggles && suspect_ == worst;
  suspect_ = straggles ? std::optional(worst) : std::nullopt;
  std::ranges::fill(blame_, 0);
  waits_ = 0;
  waited_ = {};
  if (!again) return {};
  judges_ = false;
  return "warning: rank " + std::to_string(worst) +
         " is nearly always last, and the others wait for it " + std::to_string(percent) +
         "% of the time. Check its device, its cores and its data.";
}

}  // namespace lockstep::detail
