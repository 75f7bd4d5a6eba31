#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::trainer {

/// One line of metrics.jsonl.
struct Record {
  std::string split;
  int64_t step = 0;
  int64_t count = 0;
  std::vector<std::pair<std::string, double>> values = {};

  std::optional<double> find(std::string_view name) const;
};

/// The whole lines of a folder's metrics.jsonl.
std::vector<Record> read_metrics(const std::filesystem::path& folder);

/// Writes metrics.jsonl, and the same values for TensorBoard.
class MetricsLog {
 public:
  /// Appends, after dropping any lines past `last_step`.
  explicit MetricsLog(const std::filesystem::path& folder, std::optional<int64_t> last_step = {});

  /// Flushes at once, and throws if the disk will not take it.
  void write(const Record& record);

 private:
  std::filesystem::path path_;
  std::ofstream lines_;
  std::ofstream events_;
};

}  // namespace lockstep::trainer
