#pragma once

#include <filesystem>
#include <fstream>
#include <functional>

#include <lockstep/trainer/record.h>

namespace lockstep::trainer {

/// Whether `trainer eval` wrote it. Such a record is no part of the run's curves.
inline bool is_from_eval(const Record& record) { return record.labels.contains("command"); }

/// The whole lines of a folder's metrics.jsonl.
std::vector<Record> read_metrics(const std::filesystem::path& folder);

/// Writes metrics.jsonl, and the same values for TensorBoard.
class MetricsLog {
 public:
  /// Appends. With `keeps`, it first drops the lines of training for which that is false.
  explicit MetricsLog(const std::filesystem::path& folder,
                      const std::function<bool(const Record&)>& keeps = {});

  /// Flushes at once, and throws if the disk will not take it.
  void write(const Record& record);

 private:
  void append(const std::string& lines, const std::string& events);

  std::filesystem::path path_;
  std::ofstream lines_;
  std::ofstream events_;
};

}  // namespace lockstep::trainer
