#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::launcher {

/// What one rank finds when it looks around.
struct Resources {
  std::string host;
  int local_rank = 0;
  /// The UUIDs of the GPUs that it sees, in CUDA's order. Empty for a CPU job.
  std::vector<std::string> gpus;
  /// The physical cores that it may run on.
  std::vector<int> cores;
  /// The physical cores of the host, whether or not the rank may use them.
  int host_cores = 0;
  /// The container's CPU quota, in cores, or 0 for none.
  int core_quota = 0;
  /// OMP_NUM_THREADS, or 0 if it is not set.
  int requested_threads = 0;
  /// It has seen that mpirun was left to bind the ranks as it likes.
  bool bare_mpirun = false;
  /// `lockstep-run --share-gpu` has put all ranks on the first GPU.
  bool shares_gpu = false;
  /// `put_own_gpu_first` has reordered its GPUs.
  bool own_gpu_first = false;
};

struct Placement {
  /// The index among the rank's visible GPUs, or -1 for the CPU.
  int gpu = -1;
  int threads = 1;

  bool operator==(const Placement&) const = default;
};

/// Numbers the ranks of each host, for a launcher that has not.
void count_local_ranks(std::vector<Resources>& ranks);

/// Gives each rank its GPU and its fair part of the cores. Throws std::invalid_argument, naming the
/// ranks, if one would have no GPU or two would share one unasked.
std::vector<Placement> place(const std::vector<Resources>& ranks);

/// The index of a rank's GPU among those that it sees. `place` checks that there is such a GPU.
int choose_gpu(const Resources& rank);

/// A rank's fair part of the cores, whatever OMP_NUM_THREADS says. At least 1.
int share_of_cores(const std::vector<Resources>& ranks, int rank);

/// The start-up table, followed by advice if pinning leaves most of a host idle, or if the ranks of
/// a host cannot see each other's GPUs.
std::string placement_table(const std::vector<Resources>& ranks,
                            const std::vector<Placement>& placements, std::string_view backend);

/// "rank 2" or "rank 2, rank 5", so that a search for one rank finds it.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace lockstep::launcher
