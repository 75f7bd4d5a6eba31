#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <string>
#include <vector>

#include <fmt/format.h>

namespace lockstep::detail {

/// The name of the folder that holds the committed checkpoint of a step.
inline std::string checkpoint_name(int64_t step) { return fmt::format("step-{:08}", step); }

/// The steps of the committed checkpoints in a folder, newest first.
inline std::vector<int64_t> checkpoint_steps(const std::filesystem::path& folder) {
  std::vector<int64_t> steps;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    int64_t step = -1;
    if (name.starts_with("step-")) std::from_chars(&name[5], name.data() + name.size(), step);
    if (step >= 0 && checkpoint_name(step) == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

}  // namespace lockstep::detail
