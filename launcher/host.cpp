#include "host.h"

#include <malloc.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>

#include <lockstep/launcher/binding.h>

namespace lockstep::launcher {
namespace {

// Hyperthreads add little to dense arithmetic, so a core goes by the name of its first thread.
int core_of(int cpu) {
  std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                         "/topology/thread_siblings_list");
  int first = 0;
  return siblings >> first ? first : cpu;
}

int cgroup_core_quota() {
  std::ifstream limit("/sys/fs/cgroup/cpu.max");  // "max 100000" when there is none
  long quota = 0;
  long period = 0;
  if (!(limit >> quota >> period) || period <= 0) return 0;
  return static_cast<int>((quota + period - 1) / period);
}

}  // namespace

std::string host_name() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

Resources inspect_host(const Launch& launch, const Environment& environment) {
  Resources resources;
  resources.host = host_name();
  resources.local_rank = launch.local_rank;
  resources.shares_gpu = environment.contains(kShareGpu);
  resources.core_quota = cgroup_core_quota();
  resources.bare_mpirun =
      launch.launcher == Launcher::open_mpi && started_by_bare_mpirun(environment);

  // std::thread::hardware_concurrency() would miss that mpirun has pinned us.
  cpu_set_t allowed{};
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  std::set<int> all;
  std::set<int> mine;
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    const int core = core_of(cpu);
    all.insert(core);
    if (!known || CPU_ISSET(cpu, &allowed)) mine.insert(core);
  }
  resources.cores.assign(mine.begin(), mine.end());
  resources.host_cores = static_cast<int>(all.size());

  if (const auto found = environment.find("OMP_NUM_THREADS"); found != environment.end()) {
    const std::string& value = found->second;
    std::from_chars(value.data(), value.data() + value.size(), resources.requested_threads);
  }
  return resources;
}

// CUDA reads the list up to its first entry that names no device.
namespace {

// The entries that CUDA_VISIBLE_DEVICES has, or would need for all GPUs.
std::vector<std::string> name_gpus(const Environment& environment) {
  std::vector<std::string> names;
  if (const auto visible = environment.find("CUDA_VISIBLE_DEVICES"); visible != environment.end()) {
    std::istringstream list(visible->second);
    for (std::string entry; std::getline(list, entry, ',') && !entry.empty() && entry[0] != '-';)
      names.push_back(entry);
    return names;
  }
  // NOLINTNEXTLINE(*-command-processor): the command is a constant
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen("nvidia-smi -L 2>/dev/null", "r"),
                                                     pclose);
  for (std::array<char, 512> line{};
       output && std::fgets(line.data(), line.size(), output.get()) != nullptr;) {
    if (std::string_view(line.data()).starts_with("GPU "))
      names.push_back(std::to_string(names.size()));
  }
  return names;
}

}  // namespace

int count_gpus(const Environment& environment) {
  return static_cast<int>(name_gpus(environment).size());
}

void put_own_gpu_first(const Resources& rank, const Environment& environment) {
  const std::vector<std::string> names = name_gpus(environment);
  if (rank.shares_gpu || names.size() < 2) return;
  std::string list;
  for (size_t index = 0; index < names.size(); ++index)
    list += (index > 0 ? "," : "") + names[(rank.local_rank + index) % names.size()];
  setenv("CUDA_VISIBLE_DEVICES", list.c_str(), /*overwrite=*/1);
}

void confine_nccl(const std::string& interface, bool is_loopback) {
  // Without the "=", NCCL takes the name for a prefix.
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*overwrite=*/is_loopback ? 1 : 0);
}

void let_nccl_share_a_gpu(int rank) {
  const Environment variables{{"NCCL_HOSTID", "rank-" + std::to_string(rank)},
                              {"NCCL_NET", "Socket"},
                              {"NCCL_P2P_DISABLE", "1"},
                              {"NCCL_SHM_DISABLE", "1"},
                              {"NCCL_NVLS_ENABLE", "0"},
                              {"NCCL_MAX_CTAS", "2"}};
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

void keep_freed_memory(const Environment& environment) {
  for (const auto& [name, value] : environment) {
    const bool tunable = name == "GLIBC_TUNABLES" && value.find("malloc") != std::string::npos;
    if (tunable || name.starts_with("MALLOC_")) return;
  }
  constexpr int kMostFromHeap = 32 << 20;  // glibc allows no more
  mallopt(M_MMAP_THRESHOLD, kMostFromHeap);
  mallopt(M_TRIM_THRESHOLD, -1);
}

}  // namespace lockstep::launcher
