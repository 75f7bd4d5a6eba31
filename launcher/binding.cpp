#include "binding.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <regex>
#include <sstream>

namespace lockstep::launcher {
namespace {

std::vector<std::string> split_file(const std::string& path, char separator) {
  std::ifstream file(path);
  std::vector<std::string> parts;
  for (std::string part; std::getline(file, part, separator);) parts.push_back(part);
  return parts;
}

std::string status_field(pid_t process, const std::string& name) {
  for (const std::string& line : split_file("/proc/" + std::to_string(process) + "/status", '\n')) {
    if (line.starts_with(name + ":\t")) return line.substr(name.size() + 2);
  }
  return {};
}

struct Ancestor {
  pid_t process;
  /// Otherwise it is the daemon that mpirun has started on another host.
  bool is_mpirun;
};

// A wrapper script may stand between it and the rank.
std::optional<Ancestor> find_open_mpi() {
  for (pid_t process = getppid(); process > 0;) {
    const std::string name = status_field(process, "Name");
    if (name == "prted" || name == "orted") return Ancestor{process, false};
    if (name == "prterun" || name == "orterun" || name.starts_with("mpirun") ||
        name.starts_with("mpiexec")) {
      return Ancestor{process, true};
    }
    process = std::stoi("0" + status_field(process, "PPid"));
  }
  return {};
}

}  // namespace

bool chooses_binding(const std::vector<std::string>& command, const Environment& environment) {
  const std::regex choice(
      "^--?(bind-to|cpu-set|cpu-list|cpus-per|rankfile|rf$)|^rankfile|:pe[=-]|binding_policy|"
      "(^|/)(taskset|numactl|hwloc-bind)$",
      std::regex::icase);
  const auto is_choice = [&](const std::string& text) { return std::regex_search(text, choice); };
  return std::ranges::any_of(command, is_choice) ||
         std::ranges::any_of(environment, [&](const auto& entry) {
           const auto& [name, value] = entry;
           return (name.starts_with("OMPI_MCA_") || name.starts_with("PRTE_MCA_")) &&
                  (is_choice(name) || is_choice(value));
         });
}

bool started_by_bare_mpirun(const Environment& environment) {
  const std::optional<Ancestor> launcher = find_open_mpi();
  if (!launcher || !launcher->is_mpirun) return false;
  const std::string command = "/proc/" + std::to_string(launcher->process) + "/cmdline";
  return !chooses_binding(split_file(command, '\0'), environment);
}

std::vector<int> prefer_cpus(const std::vector<int>& granted, const std::string& list) {
  std::vector<int> preferred;
  std::istringstream ranges(list);
  for (int first = 0; ranges >> first; ranges.ignore()) {
    int last = first;
    if (ranges.peek() == '-') ranges.ignore() >> last;
    std::ranges::copy_if(granted, std::back_inserter(preferred),
                         [&](int cpu) { return cpu >= first && cpu <= last; });
  }
  return preferred.empty() ? granted : preferred;
}

void widen_binding(const std::string& gpu_address) {
  const std::optional<Ancestor> launcher = find_open_mpi();
  cpu_set_t mask{};
  if (!launcher || sched_getaffinity(launcher->process, sizeof mask, &mask) != 0) return;
  std::vector<int> granted;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) granted.push_back(cpu);
  }
  std::string near_gpu;
  std::ifstream("/sys/bus/pci/devices/" + gpu_address + "/local_cpulist") >> near_gpu;
  CPU_ZERO(&mask);
  for (const int cpu : prefer_cpus(granted, near_gpu)) CPU_SET(cpu, &mask);
  // MPI, CUDA and the watch have started threads already.
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof mask, &mask);
  }
}

}  // namespace lockstep::launcher
