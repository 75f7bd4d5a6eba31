#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <lockstep/trainer/context.h>

namespace lockstep::trainer {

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
