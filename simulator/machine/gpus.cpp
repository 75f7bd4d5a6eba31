#include "gpus.h"

#include <algorithm>
#include <cstdio>
#include <iterator>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>

#include <fmt/format.h>

#include <lockstep/launcher/launch.h>
#include <lockstep/simulator/machine/streams.h>

namespace lockstep::simulator {
namespace {

constexpr size_t kLargestComputed = 200'000;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

Settings settings_from_environment() {
  std::istringstream options(variable(kOptionsVariable));
  return parse_settings({std::istream_iterator<std::string>(options), {}});
}

// CUDA reads the list up to its first entry that names no device.
std::vector<int> read_visible_gpus(int gpus) {
  std::vector<int> visible;
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) {
    visible.resize(gpus);
    std::iota(visible.begin(), visible.end(), 0);
    return visible;
  }
  std::istringstream list(variable("CUDA_VISIBLE_DEVICES"));
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < gpus; list.ignore()) visible.push_back(gpu);
  return visible;
}

struct Process {
  Process() {
    // CUDA registers its own teardown at its first use too, so a later exit handler still finds
    // it working and an earlier one does not.
    std::atexit([] {
      immortal<Process>().exiting = true;
      stop_streams();
    });
  }

  Settings settings = settings_from_environment();
  launcher::Launch launch = launcher::detect_launch(launcher::current_environment());
  Report& report = map_report(variable(kReportsVariable), launch.rank);
  std::array<std::atomic<bool>, kMostGpus> contexts{};
  std::atomic<bool> exiting = false;
  std::atomic<bool> frozen = false;
  std::atomic<cudaError_t> device_error = cudaSuccess;
  std::mutex faults_mutex;
  std::set<std::string> faults;
};

Process& process() { return immortal<Process>(); }

void create_context(int gpu) {
  const std::vector<int>& gpus = visible_gpus();
  report().gpus_used |= uint64_t{1} << gpus[gpu];
  const bool shares = std::getenv(launcher::kShareGpu) != nullptr;
  const launcher::Launch& launch = process().launch;
  const int own =
      gpus.size() == 1 || shares || gpus[0] == launch.local_rank ? 0 : launch.local_rank;
  // A process that is alone may use all GPUs, as under nn.DataParallel.
  if (gpu == own || launch.size == 1) return;
  fault(fmt::format(
      "this rank uses cuda:{}, but its own GPU is cuda:{}. Put tensors on group.device(), and call "
      "group.bind_thread() in each thread of your own.",
      gpu, own));
}

}  // namespace

const Settings& settings() { return process().settings; }
Report& report() { return process().report; }

void fault(const std::string& text) {
  const std::scoped_lock lock(process().faults_mutex);
  if (!process().faults.insert(text).second) return;
  ++report().faults.add(text);
  fmt::print(stderr, "[rank {}] simulated GPU: {}\n", process().launch.rank, text);
}

bool too_large_to_compute(size_t bytes) {
  return settings().shapes_only && bytes > kLargestComputed;
}

const std::vector<int>& visible_gpus() {
  // As in CUDA, the variable is read at the first call that needs it.
  static const auto* const kGpus = new std::vector(read_visible_gpus(settings().gpus));
  return *kGpus;
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

bool has_context(int gpu) { return process().contexts.at(gpu); }

cudaError_t enter_context() {
  if (process().exiting) return note(cudaErrorCudartUnloading);
  if (visible_gpus().empty()) return note(cudaErrorNoDevice);
  if (!process().contexts[current_gpu()].exchange(true)) create_context(current_gpu());
  return cudaSuccess;
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t note(cudaError_t error) {
  if (error != cudaSuccess) last_error() = error;
  return error;
}

void fail_on_device(const std::string& text) {
  if (process().device_error.exchange(cudaErrorAssert) == cudaSuccess) fault(text);
}

cudaError_t device_error() { return note(process().device_error); }

std::atomic<bool>& is_frozen() { return process().frozen; }

}  // namespace lockstep::simulator
