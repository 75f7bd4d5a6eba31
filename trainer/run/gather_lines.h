#pragma once

#include <sstream>

#include <lockstep/comm/process_group.h>

namespace lockstep::trainer {

/// Collective. The lines of all ranks, in the order of the ranks. None may hold a NUL.
inline std::vector<std::string> gather_lines(const ProcessGroup& group,
                                             const std::vector<std::string>& own) {
  std::string joined;
  for (const std::string& line : own) joined += line + '\0';
  std::vector<std::string> all;
  for (const std::string& of_rank : group.all_gather(joined)) {
    std::istringstream stream(of_rank);
    for (std::string line; std::getline(stream, line, '\0');) all.push_back(line);
  }
  return all;
}

}  // namespace lockstep::trainer
