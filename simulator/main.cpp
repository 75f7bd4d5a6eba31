// lockstep-simulate: starts a program's ranks with the simulator in place of CUDA, and reports.
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <lockstep/launcher/run/job.h>
#include <lockstep/simulator/report.h>
#include <lockstep/simulator/settings.h>

namespace {

using namespace lockstep::simulator;
namespace fs = std::filesystem;
namespace launcher = lockstep::launcher;
using Json = nlohmann::ordered_json;

constexpr const char* kUsage = R"(usage: lockstep-simulate [OPTION…] PROGRAM [ARGUMENT…]
Runs PROGRAM, which may be a Python script, on simulated GPUs, one rank for each.
  --gpus N            how many (2)
  --memory-mib M      the memory of each (81920)
  --capability X.Y    the compute capability that they claim (9.0)
  --shapes-only       compute no tensor over 200 kB, to count a large model's memory and launches
  --report FILE       write each rank's counts and faults there, as JSON
  --nccl ACTION:PLACE[:RANK]
                      make NCCL hang, fail or wait (as in 4s) in init, abort, shutdown or the
                      collective with that number; a collective can also freeze or scramble
  --no-launch         become PROGRAM, as one rank of a job that you start yourself
)";

fs::path own_path() { return fs::read_symlink("/proc/self/exe"); }

void prepend(const char* variable, const std::string& entry) {
  const char* const rest = std::getenv(variable);
  setenv(variable, (rest != nullptr && *rest != '\0' ? entry + ":" + rest : entry).c_str(), 1);
}

[[noreturn]] void become_program(const Settings& settings) {
  // LD_PRELOAD cannot hold a path with a space, so the library is found through its folder.
  const fs::path folder = (own_path().parent_path() / LOCKSTEP_SIMULATOR_DIR).lexically_normal();
  prepend("LD_LIBRARY_PATH", folder);
  prepend("LD_PRELOAD", "libcuda.so.1");
  // TorchScript's fuser compiles kernels at run time, which cannot be simulated.
  setenv("PYTORCH_TENSOREXPR", "0", 1);
  // There is no nvidia-smi to count them.
  setenv("CUDA_VISIBLE_DEVICES",
         fmt::to_string(fmt::join(std::views::iota(0, settings.gpus), ",")).c_str(),
         /*overwrite=*/0);
  setenv(kOptionsVariable, settings.machine_options.c_str(), 1);
  std::vector<char*> arguments;
  for (const std::string& argument : settings.program) {
    arguments.push_back(const_cast<char*>(argument.c_str()));
  }
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  throw std::invalid_argument(
      fmt::format("cannot run {}: {}.", arguments[0], std::strerror(errno)));
}

Json to_json(const Report& report) {
  std::vector<int> gpus;
  for (int gpu = 0; gpu < kMostGpus; ++gpu) {
    if ((report.gpus_used >> gpu & 1) != 0) gpus.push_back(gpu);
  }
  std::vector<std::string> faults;
  for (const auto& [text, count] : report.faults.read()) faults.push_back(text);
  std::map<std::string, int64_t> operators;
  for (const auto& [name, calls] : report.operators.read()) operators[name] += *calls;
  Json kernels = Json::array();
  for (const auto& [name, counts] : report.kernels.read()) {
    kernels.push_back({{"name", name},
                       {"launches", counts->launches.load()},
                       {"most_warps", counts->most_warps.load()}});
  }
  return {{"peak_bytes", report.peak_bytes.load()},
          {"peak_allocated_bytes", report.peak_allocated_bytes.load()},
          {"launches", report.launches.load()},
          {"host_syncs", report.host_syncs.load()},
          {"collectives", report.collectives.load()},
          {"pageable_uploads", report.pageable_uploads.load()},
          {"operator_bytes", report.operator_bytes.load()},
          {"gpus_used", gpus},
          {"faults", faults},
          {"operators", operators},
          {"kernels", kernels}};
}

std::string summary(const Json& ranks) {
  constexpr const char* kRow = "{:<6}{:<6}{:>10}{:>10}{:>12}{:>13}{:>8}\n";
  std::string text =
      "\nOn the simulated GPUs:\n" + fmt::format(kRow, "rank", "GPUs", "peak MiB", "launches",
                                                 "host waits", "collectives", "faults");
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto count = [&](const char* name) { return ranks[rank][name].get<int64_t>(); };
    const auto gpus = ranks[rank]["gpus_used"].get<std::vector<int>>();
    text += fmt::format(kRow, rank, gpus.empty() ? "none" : fmt::to_string(fmt::join(gpus, ",")),
                        count("peak_bytes") >> 20, count("launches"), count("host_syncs"),
                        count("collectives"), ranks[rank]["faults"].size());
  }
  return text;
}

launcher::Outcome run_ranks(const Settings& settings, const std::vector<std::string>& arguments) {
  launcher::RunOptions options{.ranks = settings.gpus, .program = {own_path(), "--no-launch"}};
  options.program.insert(options.program.end(), arguments.begin(), arguments.end());
  // A variable that hides the machine's real GPUs does not mean the simulated ones.
  unsetenv("CUDA_VISIBLE_DEVICES");
  launcher::hold_signals();
  return launcher::run_job(launcher::plan_job(options));
}

int launch(const Settings& settings, const std::vector<std::string>& arguments) {
  // Opened first, so that a long run does not end with nowhere to write.
  std::ofstream file;
  if (!settings.report.empty()) file.open(settings.report);
  if (!file) {
    throw std::invalid_argument(
        fmt::format("cannot write {}: {}.", settings.report, std::strerror(errno)));
  }
  std::string folder = fs::temp_directory_path() / "lockstep-simulator-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder);
  }
  const std::shared_ptr<void> tidy(nullptr, [&](void*) { fs::remove_all(folder); });
  setenv(kReportsVariable, folder.c_str(), 1);
  if (settings.shapes_only) {
    std::cerr << "lockstep-simulate: only shapes are computed, so the losses and any saved "
                 "weights mean nothing.\n";
  }

  const int status = run_ranks(settings, arguments).status;

  Json ranks = Json::array();
  bool faulty = false;
  for (int rank = 0; rank < settings.gpus; ++rank) {
    ranks.push_back(to_json(map_report(folder, rank)));
    faulty |= !ranks.back()["faults"].empty();
  }
  std::cerr << summary(ranks);
  if (status == 128 + SIGSEGV) {
    std::cerr << "As on a real GPU, host code crashes if it reads a GPU tensor through data_ptr or "
                 "an accessor. Copy the tensor with .cpu() first.\n";
  }
  if (file.is_open()) {
    file << ranks.dump(1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
    if (!file) throw std::system_error(errno, std::generic_category(), settings.report);
  }
  return status != 0 ? status : static_cast<int>(faulty);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (!arguments.empty() && (arguments[0] == "-h" || arguments[0] == "--help")) {
      std::cout << kUsage;
      return 0;
    }
    Settings settings = parse_settings(arguments);
    if (settings.program.empty()) throw std::invalid_argument("name a program to run.");
    settings.program = launcher::resolve_program(settings.program, launcher::current_environment());
    if (settings.launch) return launch(settings, arguments);
    if (!settings.report.empty() && std::getenv(kReportsVariable) == nullptr) {
      throw std::invalid_argument("--report does not go with --no-launch.");
    }
    become_program(settings);
  } catch (const std::invalid_argument& error) {
    std::cerr << "lockstep-simulate: " << error.what() << '\n' << kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "lockstep-simulate: " << error.what() << '\n';
    return 1;
  }
}
