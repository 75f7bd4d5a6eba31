#include <iostream>

#include <lockstep/launcher/run/job.h>

namespace {

using namespace lockstep::launcher;

constexpr const char* kUsage =
    "usage: lockstep-run [-n N] [--restarts K] PROGRAM [ARGUMENT…]\n"
    "Starts N ranks on this host, by default one for each GPU. Ctrl-C and SIGTERM reach them as\n"
    "SIGUSR1, so that they can save. A job that fails is started again, up to K times.\n";

// Done, bad input and stopped: starting again would not help.
bool is_final(int status) { return status == 0 || status == 2 || status == 75; }

int run(const std::vector<std::string>& arguments) {
  const Environment environment = current_environment();
  const RunOptions options = parse_arguments(arguments, environment);
  check_program(options.program[0], environment);
  hold_signals();
  for (int restarts = 0;; ++restarts) {
    const Outcome outcome = run_job(plan_job(options, environment));
    if (is_final(outcome.status) || outcome.asked_to_stop || restarts == options.restarts) {
      return outcome.status;
    }
    std::cerr << "lockstep-run: the job failed with status " << outcome.status << ". Restart "
              << restarts + 1 << " of " << options.restarts << ".\n";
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
