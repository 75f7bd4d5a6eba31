#pragma once

#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include <fmt/format.h>
#include <torch/cuda.h>

namespace lockstep::bench {

/// Milliseconds for one call: the median of five blocks, after one more that warms up.
template <class Work>
double milliseconds(int calls_per_block, c10::Device device, const Work& work) {
  std::vector<double> blocks;
  for (int block = 0; block < 6; ++block) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls_per_block; ++call) work();
    if (device.is_cuda()) torch::cuda::synchronize(device.index());
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (block > 0) blocks.push_back(time.count() / calls_per_block);
  }
  std::ranges::sort(blocks);
  return blocks[2];
}

/// One line, as compare.py reads it.
inline void result(std::string_view name, double value) {
  std::cout << fmt::format("result {} {}\n", name, value) << std::flush;
}

}  // namespace lockstep::bench
