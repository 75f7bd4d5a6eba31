#pragma once

#include <string>
#include <vector>

#include <lockstep/launcher/launch.h>

namespace lockstep::launcher {

struct RunOptions {
  int ranks = 0;
  int restarts = 0;
  bool shares_gpu = false;
  std::vector<std::string> program;
};

/// Throws std::invalid_argument. Without -n, there is one rank for each GPU, or else one.
RunOptions parse_arguments(const std::vector<std::string>& arguments,
                           const Environment& environment);

/// The command as it is, or for a Python script one that runs it with the package imported. Throws
/// std::invalid_argument unless the program exists, at that path or on PATH.
std::vector<std::string> resolve_program(std::vector<std::string> command,
                                         const Environment& environment);

/// A process to start, with the variables that it gets beyond ours.
struct Command {
  std::vector<std::string> arguments;
  Environment variables = {};
};

/// One process for each rank. They meet on a port of loopback, which this process holds for them.
std::vector<Command> plan_job(const RunOptions& options);

}  // namespace lockstep::launcher
