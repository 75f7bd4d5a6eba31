#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include <lockstep/trainer/context.h>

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

/// Moves the samples that `Context::hold_out` chooses to a list of their own. `lot_of` takes a
/// sample and the split's seed.
template <class Sample>
std::vector<Sample> split_off(Context& context, std::vector<Sample>& samples, double fraction,
                              const auto& lot_of) {
  const std::vector<bool> is_held_out =
      context.hold_out(std::ssize(samples), fraction,
                       [&](int64_t index, uint64_t seed) { return lot_of(samples[index], seed); });
  std::vector<Sample> part;
  for (size_t index = 0; Sample& sample : std::exchange(samples, {}))
    (is_held_out[index++] ? part : samples).push_back(std::move(sample));
  return part;
}

}  // namespace lockstep::trainer
