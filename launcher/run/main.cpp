#include <algorithm>
#include <filesystem>
#include <iostream>

#include <lockstep/launcher/progress_file.h>
#include <lockstep/launcher/run/job.h>
#include <lockstep/launcher/run/supervisor.h>

namespace {

using namespace lockstep::launcher;

constexpr const char* kUsage =
    "usage: lockstep-run [-n N] [--restarts K] [--share-gpu] PROGRAM [ARGUMENT…]\n"
    "Starts N ranks on this host, by default one for each GPU. Ctrl-C, SIGTERM and SIGHUP reach\n"
    "them as SIGUSR1, so that they can save. A job that fails is started again after a pause,\n"
    "up to K times in a row without a new checkpoint. --share-gpu puts all ranks on the first\n"
    "GPU, which is slow, and meant for tests. PROGRAM may be a Python script, in which Ctrl-C\n"
    "raises KeyboardInterrupt.\n";

constexpr int kLongestPause = 60;

// The file through which the ranks tell of a new checkpoint.
class ProgressFile {
 public:
  ProgressFile() : fd_(mkstemp(path_.data())) { setenv(kProgressFile, path_.c_str(), 1); }
  ProgressFile(const ProgressFile&) = delete;
  ProgressFile& operator=(const ProgressFile&) = delete;
  ~ProgressFile() { unlink(path_.c_str()); }

  /// Whether there was one since the last call.
  bool take() const { return lseek(fd_, 0, SEEK_END) > 0 && ftruncate(fd_, 0) == 0; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "lockstep-run-XXXXXX";
  int fd_;
};

// Done, bad input and stopped: starting again would not help.
bool is_final(int status) { return status == 0 || status == 2 || status == kStopped; }

int run(const std::vector<std::string>& arguments) {
  const Environment environment = current_environment();
  RunOptions options = parse_arguments(arguments, environment);
  options.program = resolve_program(options.program, environment);
  if (options.shares_gpu) setenv(kShareGpu, "1", 1);
  hold_signals();
  if (options.restarts == 0) return run_job(plan_job(options)).status;
  const ProgressFile progress;
  for (int restarts = 0;; ++restarts) {
    const Outcome outcome = run_job(plan_job(options));
    if (progress.take()) restarts = 0;
    if (is_final(outcome.status) || outcome.asked_to_stop || restarts == options.restarts) {
      return outcome.status;
    }
    const int pause = std::min(1 << std::min(restarts, 6), kLongestPause);
    std::cerr << "lockstep-run: the job failed with status " << outcome.status << ". Restart "
              << restarts + 1 << " of " << options.restarts << ", in " << pause << " s.\n";
    if (!sleep_unless_stopped(std::chrono::seconds(pause))) return outcome.status;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.empty() || (arguments[0] != "-h" && arguments[0] != "--help"))
      return run(arguments);
    std::cout << kUsage;
    return 0;
  } catch (const std::invalid_argument& error) {
    std::cerr << "lockstep-run: " << error.what() << '\n' << kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "lockstep-run: " << error.what() << '\n';
    return 1;
  }
}
