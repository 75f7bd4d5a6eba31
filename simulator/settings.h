#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::simulator {

/// The variables through which `lockstep-simulate` talks to the library in each rank.
inline constexpr const char* kOptionsVariable = "LOCKSTEP_SIMULATOR_OPTIONS";
inline constexpr const char* kReportsVariable = "LOCKSTEP_SIMULATOR_REPORTS";

inline constexpr int kMostGpus = 64;

/// Something that NCCL is told to do wrong: `--nccl ACTION:PLACE[:RANK]`.
struct NcclFault {
  enum class Action { hang, fail, delay, freeze, scramble };

  Action action = Action::hang;
  double delay_seconds = 0;
  /// "init", "abort", "shutdown", or the number of a collective, from 1.
  std::string place;
  /// Empty for every rank.
  std::optional<int> rank;
};

struct Settings {
  int gpus = 2;
  int64_t memory_bytes = int64_t{80} << 30;
  /// Ten times the compute capability.
  int capability = 90;
  bool shapes_only = false;
  std::vector<NcclFault> nccl_faults;
  /// The options that gave the members above, separated by spaces.
  std::string machine_options;

  std::string report;
  bool launch = true;
  std::vector<std::string> program;
};

/// Reads the command line of `lockstep-simulate`. Throws std::invalid_argument.
Settings parse_settings(const std::vector<std::string>& arguments);

}  // namespace lockstep::simulator
