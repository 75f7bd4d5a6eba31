#include "placement.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>
#include <stdexcept>

namespace lockstep::launcher {
namespace {

struct Host {
  int ranks = 0;
  std::map<int, int> ranks_on_core;
};

std::map<std::string, Host> hosts_of(const std::vector<Resources>& ranks) {
  std::map<std::string, Host> hosts;
  for (const Resources& rank : ranks) {
    Host& host = hosts[rank.host];
    ++host.ranks;
    for (const int core : rank.cores) ++host.ranks_on_core[core];
  }
  return hosts;
}

// A core that k ranks may use counts 1/k for each, which is right whether the launcher pinned the
// ranks to cores, to sockets or not at all.
int fair_cores(const Resources& rank, const Host& host) {
  double share = 1e-6;
  for (const int core : rank.cores) share += 1.0 / host.ranks_on_core.at(core);
  int threads = static_cast<int>(share);
  if (rank.core_quota > 0) threads = std::min(threads, rank.core_quota / host.ranks);
  return std::max(threads, 1);
}

void check_gpus(const std::vector<Resources>& ranks) {
  std::vector<int> without;
  std::map<std::pair<std::string, std::string>, std::vector<int>> users;
  for (int index = 0; index < std::ssize(ranks); ++index) {
    const Resources& rank = ranks[index];
    const int gpu = choose_gpu(rank);
    if (gpu < std::ssize(rank.gpus)) {
      users[{rank.host, rank.gpus[gpu]}].push_back(index);
    } else {
      without.push_back(index);
    }
  }
  if (!without.empty()) {
    const Resources& first = ranks[without.front()];
    throw std::invalid_argument("no GPU is left for " + name_ranks(without) + ": " + first.host +
                                " shows " + std::to_string(first.gpus.size()) +
                                ". Start one rank per GPU, or check CUDA_VISIBLE_DEVICES.");
  }
  for (const auto& [gpu, sharing] : users) {
    if (sharing.size() == 1 || ranks[sharing[0]].shares_gpu) continue;
    throw std::invalid_argument(
        name_ranks(sharing) + " would share " + gpu.second + " on " + gpu.first +
        ". Start one rank per GPU, or check CUDA_VISIBLE_DEVICES." +
        (ranks[sharing[0]].own_gpu_first
             ? " If the program has used CUDA before it joined the job, join first."
             : ""));
  }
}

std::string pinning_advice(const std::vector<Resources>& ranks) {
  const auto hosts = hosts_of(ranks);
  for (const Resources& rank : ranks) {
    const int fair_share = rank.host_cores / hosts.at(rank.host).ranks;
    if (rank.cores.size() > 1 || fair_share < 2) continue;
    return "warning: a rank on " + rank.host + " is pinned to one core of " +
           std::to_string(rank.host_cores) +
           ", which starves its data loader. Pass --bind-to none to mpirun, or --cpus-per-task=" +
           std::to_string(fair_share) + " to srun.\n";
  }
  return {};
}

// NCCL connects the GPUs of a host through memory handles, and a process cannot open the handle of
// a GPU that its cgroup hides.
std::string visibility_advice(const std::vector<Resources>& ranks) {
  const auto hosts = hosts_of(ranks);
  for (const Resources& rank : ranks) {
    if (rank.gpus.size() != 1 || rank.shares_gpu || hosts.at(rank.host).ranks == 1) continue;
    return "warning: each rank on " + rank.host +
           " sees only its own GPU, so NCCL may fail with \"invalid device ordinal\", or go "
           "without NVLink. With Slurm, ask for --gpus-per-node and not --gpus-per-task.\n";
  }
  return {};
}

}  // namespace

void count_local_ranks(std::vector<Resources>& ranks) {
  std::map<std::string, int> counts;
  for (Resources& rank : ranks) rank.local_rank = counts[rank.host]++;
}

int choose_gpu(const Resources& rank) {
  // A scheduler that shows each task one GPU has chosen already.
  return rank.gpus.size() == 1 || rank.shares_gpu || rank.own_gpu_first ? 0 : rank.local_rank;
}

int share_of_cores(const std::vector<Resources>& ranks, int rank) {
  return fair_cores(ranks[rank], hosts_of(ranks).at(ranks[rank].host));
}

std::vector<Placement> place(const std::vector<Resources>& ranks) {
  const bool on_gpus = std::ranges::any_of(ranks, [](auto& rank) { return !rank.gpus.empty(); });
  if (on_gpus) check_gpus(ranks);
  const auto hosts = hosts_of(ranks);
  std::vector<Placement> placements;
  placements.reserve(ranks.size());
  for (const Resources& rank : ranks) {
    placements.push_back({.gpu = on_gpus ? choose_gpu(rank) : -1,
                          .threads = rank.requested_threads > 0
                                         ? rank.requested_threads
                                         : fair_cores(rank, hosts.at(rank.host))});
  }
  return placements;
}

std::string placement_table(const std::vector<Resources>& ranks,
                            const std::vector<Placement>& placements, std::string_view backend) {
  int host_width = 4;
  for (const Resources& rank : ranks) {
    host_width = std::max(host_width, static_cast<int>(rank.host.size()));
  }
  std::ostringstream table;
  const auto row = [&](auto rank, const auto& host, const auto& device, auto threads, auto last) {
    table << std::left << std::setw(6) << rank << std::setw(host_width + 2) << host << std::setw(8)
          << device << std::setw(9) << threads << last << '\n';
  };
  row("rank", "host", "device", "threads", "backend");
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto [gpu, threads] = placements[rank];
    row(rank, ranks[rank].host, gpu < 0 ? "cpu" : "cuda:" + std::to_string(gpu), threads, backend);
  }
  return table.str() + pinning_advice(ranks) + visibility_advice(ranks);
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::string text;
  for (const int rank : ranks) text += (text.empty() ? "rank " : ", rank ") + std::to_string(rank);
  return text;
}

}  // namespace lockstep::launcher
