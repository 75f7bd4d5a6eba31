#include "launch.h"

#include <unistd.h>

#include <charconv>
#include <sstream>
#include <stdexcept>

namespace lockstep::launcher {
namespace {

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  bool has(std::string_view key) const { return !text(key).empty(); }

  std::string text(std::string_view key, std::string_view fallback = {}) const {
    const auto found = environment_.find(key);
    return found == environment_.end() ? std::string(fallback) : found->second;
  }

  int number(std::string_view key) const {
    const std::string value = text(key);
    const char* const end = value.data() + value.size();
    int result = 0;
    const auto parsed = std::from_chars(value.data(), end, result);
    if (parsed.ec != std::errc() || parsed.ptr != end || result < 0) {
      throw std::invalid_argument("the launcher's variable " + std::string(key) + " is \"" + value +
                                  "\", which is not a count. Set it, or unset the variables that "
                                  "an earlier launcher left behind.");
    }
    return result;
  }

  int number(std::string_view key, int fallback) const { return has(key) ? number(key) : fallback; }

 private:
  const Environment& environment_;
};

// "gpu[03-05,9],login1" starts with "gpu03".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

// "4(x2),3" is four tasks on each of two nodes, then three on one.
int slurm_tasks_on_node(const std::string& list, int node) {
  std::istringstream runs(list);
  for (std::string run; std::getline(runs, run, ',');) {
    const size_t repeat = run.find("(x");
    int tasks = 0;
    int nodes = 1;
    std::from_chars(run.data(), run.data() + run.size(), tasks);
    if (repeat != std::string::npos) {
      std::from_chars(run.data() + repeat + 2, run.data() + run.size(), nodes);
    }
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return 0;
}

Launch from(const Variables& variables, Launcher launcher, std::string_view rank,
            std::string_view size, std::string_view local_rank, std::string_view local_size) {
  Launch launch;
  launch.launcher = launcher;
  launch.rank = variables.number(rank);
  launch.size = variables.number(size);
  launch.local_rank = variables.number(local_rank, launch.rank);
  launch.local_size = variables.number(local_size, launch.size);
  launch.store_host = variables.text("MASTER_ADDR");
  launch.store_port = variables.number("MASTER_PORT", 0);
  return launch;
}

Launch from_srun(const Variables& variables) {
  Launch launch =
      from(variables, Launcher::srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", {});
  launch.local_size = slurm_tasks_on_node(variables.text("SLURM_STEP_TASKS_PER_NODE"),
                                          variables.number("SLURM_NODEID", 0));
  if (launch.store_host.empty()) {
    launch.store_host = first_slurm_host(variables.text("SLURM_STEP_NODELIST"));
  }
  if (launch.store_port == 0) {
    // Below the ephemeral range, and different for the steps and jobs that share a node.
    const int job = variables.number("SLURM_JOB_ID", 0) % 12'000;
    const int step = variables.number("SLURM_STEP_ID", 0) % 12'000;
    launch.store_port = 20'000 + (((job * 31) + step) % 12'000);
  }
  return launch;
}

Launch from_rank_variables(const Variables& variables, Launcher launcher) {
  Launch launch = from(variables, launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
  const bool meets_here = launch.store_host == "localhost" || launch.store_host.starts_with("127.");
  launch.knows_hosts = variables.has("LOCAL_WORLD_SIZE") || launch.size == 1 || meets_here;
  launch.launcher_owns_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launch.attempt =
      variables.text("TORCHELASTIC_RUN_ID") + "/" + variables.text("TORCHELASTIC_RESTART_COUNT");
  return launch;
}

// `srun -n 4 --pty bash` starts four shells, and gives the first the terminal. What is typed there
// runs once, and in a process group of its own. The variable alone would not tell: it is also set
// for `srun --pty PROGRAM`, and handed down to each srun that is typed into such a shell.
bool typed_into_srun_shell(const Variables& variables) {
  if (!variables.has("SLURM_PTY_PORT") || variables.number("SLURM_PROCID") != 0) return false;
  return !variables.has("SLURM_TASK_PID") ||
         getpgid(variables.number("SLURM_TASK_PID")) != getpgrp();
}

// In the order in which launchers nest, innermost first: srun may start mpirun's daemons, and
// either may start torchrun. A bare RANK comes last because it is the likeliest to be stale.
Launch innermost(const Variables& variables) {
  const bool has_rank = variables.has("RANK") && variables.has("WORLD_SIZE");
  if (has_rank && variables.has("TORCHELASTIC_RUN_ID")) {
    const bool own = variables.text("TORCHELASTIC_RUN_ID").starts_with(kOwnRunId);
    return from_rank_variables(variables, own ? Launcher::lockstep_run : Launcher::torchrun);
  }
  if (variables.has("OMPI_COMM_WORLD_RANK")) {
    return from(variables, Launcher::open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
  }
  // srun sets PMI_RANK too, but only MPICH's own launcher sets MPI_LOCALRANKID.
  if (variables.has("PMI_RANK") && variables.has("MPI_LOCALRANKID")) {
    return from(variables, Launcher::mpich, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
                "MPI_LOCALNRANKS");
  }
  // A batch script has SLURM_PROCID but no step.
  if (variables.has("SLURM_PROCID") && variables.number("SLURM_STEP_NUM_TASKS", 1) > 1 &&
      !typed_into_srun_shell(variables)) {
    return from_srun(variables);
  }
  return has_rank ? from_rank_variables(variables, Launcher::variables) : Launch{};
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text(*entry);
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::string_view name(Launcher launcher) {
  switch (launcher) {
    case Launcher::open_mpi:
      return "Open MPI's mpirun";
    case Launcher::mpich:
      return "MPICH's mpirun";
    case Launcher::srun:
      return "srun";
    case Launcher::torchrun:
      return "torchrun";
    case Launcher::lockstep_run:
      return "lockstep-run";
    case Launcher::variables:
      return "RANK and WORLD_SIZE";
    case Launcher::none:
      break;
  }
  return "no launcher";
}

Launch detect_launch(const Environment& environment) {
  Launch launch = innermost(Variables(environment));
  if (launch.rank >= launch.size || launch.local_rank >= launch.local_size ||
      launch.local_size > launch.size) {
    throw std::invalid_argument(
        std::string(name(launch.launcher)) + " made this process rank " +
        std::to_string(launch.rank) + " of " + std::to_string(launch.size) + ", and local rank " +
        std::to_string(launch.local_rank) + " of " + std::to_string(launch.local_size) +
        ", which cannot be. Unset the variables that an earlier launcher left behind.");
  }
  return launch;
}

}  // namespace lockstep::launcher
