#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <vector>

#include <fmt/format.h>
#include <torch/cuda.h>

namespace lockstep::bench {

using Timed = std::function<void()>;

/// Milliseconds for one call of each: the median of five blocks, after one more that warms up.
/// They take turns block by block, so that a machine whose speed drifts treats them alike.
inline std::vector<double> in_turns(int calls_per_block, c10::Device device,
                                    const std::vector<Timed>& works) {
  std::vector<std::vector<double>> blocks(works.size());
  for (int block = 0; block < 6; ++block) {
    for (size_t index = 0; index < works.size(); ++index) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls_per_block; ++call) works[index]();
      if (device.is_cuda()) torch::cuda::synchronize(device.index());
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      if (block > 0) blocks[index].push_back(time.count() / calls_per_block);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : blocks) {
    std::ranges::sort(times);
    medians.push_back(times[2]);
  }
  return medians;
}

inline double milliseconds(int calls_per_block, c10::Device device, const Timed& work) {
  return in_turns(calls_per_block, device, {work})[0];
}

/// One line, as compare.py reads it.
inline void result(std::string_view name, double value) {
  std::cout << fmt::format("result {} {}\n", name, value) << std::flush;
}

}  // namespace lockstep::bench
