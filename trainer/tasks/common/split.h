#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::trainer {

/// The lot below which about that part of `lots` lie. At least one is never below it.
inline uint64_t threshold_of(std::vector<uint64_t> lots, double fraction) {
  const int64_t wanted = std::llround(fraction * static_cast<double>(lots.size()));
  const auto nth = lots.begin() + std::min<int64_t>(wanted, std::ssize(lots) - 1);
  std::ranges::nth_element(lots, nth);
  return *nth;
}

/// Moves that part of the samples, those with the lowest lots, to a list of its own.
template <class Sample>
std::vector<Sample> split_off(std::vector<Sample>& samples, double fraction, const auto& lot_of) {
  std::vector<uint64_t> lots;
  for (const Sample& sample : samples) lots.push_back(lot_of(sample));
  const uint64_t threshold = threshold_of(std::move(lots), fraction);
  std::vector<Sample> part;
  for (Sample& sample : std::exchange(samples, {}))
    (lot_of(sample) < threshold ? part : samples).push_back(std::move(sample));
  return part;
}

}  // namespace lockstep::trainer
