#include <sys/resource.h>

#include <iostream>

#include <fmt/format.h>

#include <lockstep/trainer/commands/commands.h>

namespace lockstep::trainer {
namespace {

using Clock = std::chrono::steady_clock;

// Collective. The time of one all-reduce on the slowest rank, whose answer is checked.
double time_all_reduce(const ProcessGroup& group, int64_t bytes, int repeats) {
  const at::Tensor pattern =
      at::arange(bytes / 4, at::dtype(at::kFloat).device(group.device())).remainder(251);
  const at::Tensor values = pattern + group.rank();
  group.all_reduce(values);
  group.together([&] {
    const int size = group.size();
    if (values.equal(pattern * size + size * (size - 1) / 2)) return;
    throw std::runtime_error(fmt::format(
        "an all-reduce of {} bytes gave a wrong sum. See docs/troubleshooting.md.", bytes));
  });
  values.zero_();
  const auto start = Clock::now();
  for (int repeat = 0; repeat < repeats; ++repeat) group.all_reduce(values);
  values[0].item();  // waits for a GPU
  return group.reduce(std::chrono::duration<double>(Clock::now() - start).count() / repeats,
                      Reduce::max);
}

}  // namespace

int doctor(const ProcessGroup& group) {
  const auto say = [&](const std::string& text) {
    if (group.rank() == 0) std::cout << text << '\n' << std::flush;
  };
  say(versions());
  constexpr int64_t kLarge = int64_t{25} << 20;
  const double latency = time_all_reduce(group, 4096, 200);
  const double seconds = time_all_reduce(group, kLarge, 5);
  const double bandwidth = kLarge / seconds / 1e9;
  say(fmt::format("all-reduce over {} ranks: the sums are right", group.size()));
  if (group.size() > 1)
    say(fmt::format("  4 KiB in {:.1f} µs\n  25 MiB in {:.2f} ms, a bandwidth of {:.2f} GB/s",
                    latency * 1e6, seconds * 1e3, bandwidth));

  std::error_code absent;
  const uintmax_t free = std::filesystem::space("/dev/shm", absent).available;
  const int64_t least = group.reduce(absent ? 0 : free >> 20, Reduce::min);
  say(fmt::format("shared memory: at least {} MiB free in /dev/shm on every host\n", least));

  std::vector<std::string> advice;
  if (least < 1024)
    advice.emplace_back(
        "/dev/shm is small, and both NCCL and the shm backend use it. In Docker, pass "
        "--shm-size=8g.");
  if (group.size() == 1)
    advice.emplace_back(
        "This was one rank. Start the doctor as you would start training: lockstep-run -n 2 "
        "trainer doctor");
  if (group.device().is_cpu())
    advice.emplace_back(
        "No GPU is in use. If there is one, check nvidia-smi, CUDA_VISIBLE_DEVICES, and that NCCL "
        "has a version above.");
  if (group.size() > 1 && bandwidth < 1) {
    advice.emplace_back(
        "The bandwidth is low. Check that each rank has a core and that the fast network is in use "
        "(NCCL_SOCKET_IFNAME, or Open MPI's btl_tcp_if_include), or set "
        "distributed.compression=bf16.");
  }
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0 &&
      files.rlim_cur < 4 * static_cast<rlim_t>(group.size()) + 256) {
    advice.emplace_back("Few files may be open at once. Raise `ulimit -n`.");
  }
  say(advice.empty() ? "advice: none, all looks well" : "advice:");
  for (const std::string& line : advice) say("  " + line);
  return 0;
}

}  // namespace lockstep::trainer
