#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace lockstep::trainer {

/// What a classifier said of each sample of a dataset, in its order.
struct Outcomes {
  struct Sample {
    int64_t index;
    int64_t label;
    int64_t predicted;
    double probability;
  };

  std::vector<std::string> classes;
  std::vector<Sample> samples = {};
  std::function<std::string(int64_t index)> name_of = {};

  /// How often each (label, prediction) came up.
  std::map<std::pair<int64_t, int64_t>, int64_t> confusion() const;
  /// For each class, its number of samples.
  std::vector<int64_t> counts() const;
};

void write_predictions(const std::filesystem::path& folder, const Outcomes& outcomes);

/// per_class.csv and confusion.csv.
void write_class_tables(const std::filesystem::path& folder, const Outcomes& outcomes);

}  // namespace lockstep::trainer
