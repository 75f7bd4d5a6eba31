#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace lockstep::trainer {

/// A key that had another value, or named other contents, when the run resumed from that step.
struct Change {
  int64_t step = 0;
  std::string key;
  std::string from;
  std::string to;
};

/// run.json: what is known of a run beyond its metrics.
struct Summary {
  /// It is empty if the file is absent or damaged.
  static Summary read(const std::filesystem::path& output);
  void write(const std::filesystem::path& output) const;

  /// Leaves out those that it has, and all beyond the first thousand.
  void add_warnings(const std::vector<std::string>& texts);
  bool finished_at(int64_t last_step) const { return status == "finished" && step == last_step; }

  /// "running", "stopped", "failed" or "finished".
  std::string status;
  int64_t step = 0;
  std::string error;
  /// The step of the weights in best/, or 0.
  int64_t best_step = 0;
  std::map<std::string, std::string> settings;
  std::vector<Change> changes;
  /// The task's own files, and the scores that the report leaves out.
  std::vector<std::string> outputs;
  std::set<std::string> unreported;
  /// Those of all ranks, and of all the attempts that the run has taken.
  std::vector<std::string> warnings = {};
};

}  // namespace lockstep::trainer
