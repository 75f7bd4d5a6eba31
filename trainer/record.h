#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::trainer {

/// One line of metrics.jsonl.
struct Record {
  /// "train" or "val".
  std::string split;
  int64_t step = 0;
  int64_t count = 0;
  std::vector<std::pair<std::string, double>> values = {};
  /// Fields that are text, such as the data that `eval` read.
  std::map<std::string, std::string> labels = {};
  /// In training, over all steps since the line before. It is printed, and not stored.
  std::optional<double> mean_loss = {};

  std::optional<double> find(std::string_view name) const {
    for (const auto& [key, value] : values) {
      if (key == name) return value;
    }
    return {};
  }
};

}  // namespace lockstep::trainer
