#pragma once

#include <map>
#include <string>
#include <string_view>

namespace lockstep::launcher {

/// The variable that `lockstep-run --share-gpu` sets for its ranks.
inline constexpr const char* kShareGpu = "LOCKSTEP_SHARE_GPU";

/// lockstep-run sets torchrun's variables, and the run's id starts with this.
inline constexpr const char* kOwnRunId = "lockstep-run-";

using Environment = std::map<std::string, std::string, std::less<>>;

/// This process's environment variables.
Environment current_environment();

enum class Launcher { none, open_mpi, mpich, srun, torchrun, lockstep_run, variables };

std::string_view name(Launcher launcher);

/// Who this process is, according to whatever started it.
struct Launch {
  Launcher launcher = Launcher::none;
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  /// If not, the launcher has not said how many ranks share this host, and `local_size` is a guess.
  bool knows_hosts = true;

  /// Where the ranks find each other when MPI does not introduce them. Empty if unknown.
  std::string store_host;
  int store_port = 0;
  /// The launcher serves a store there. Otherwise rank 0 itself listens.
  bool launcher_owns_store = false;
  /// Tells the ranks of this attempt from those of earlier ones, and of other jobs.
  std::string attempt;

  bool uses_mpi() const { return launcher == Launcher::open_mpi || launcher == Launcher::mpich; }
  bool one_host() const { return knows_hosts && local_size == size; }
};

/// Reads the launcher's variables. When several launchers have left theirs, the innermost wins.
/// Throws std::invalid_argument if they make no sense.
Launch detect_launch(const Environment& environment);

}  // namespace lockstep::launcher
