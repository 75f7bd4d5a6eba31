#include "trainer.h"

#include <dlfcn.h>

#include <iostream>

#include <fmt/format.h>

#include <lockstep/trainer/commands/commands.h>
#include <lockstep/trainer/commands/memory.h>
#include <lockstep/trainer/config/values.h>
#include <lockstep/trainer/tasks/tasks.h>

namespace lockstep {
namespace trainer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsage =
    R"(usage: trainer [CONFIG.yaml] [key=value …]           train, or resume; without a file, the default job
       trainer eval [CONFIG.yaml] [key=value …]      score the weights on data.val
       trainer predict [CONFIG.yaml] [key=value …]   write predictions for data.val
       trainer generate [CONFIG.yaml] [key=value …]  let a language model answer generate.prompt
       trainer merge [CONFIG.yaml] [key=value …]     fold a LoRA adapter into its base model
       trainer check [CONFIG.yaml] [key=value …]     look at the data and estimate memory
       trainer doctor [key=value …]                  test the ranks and their transport

Start it under mpirun, srun, torchrun --no-python or lockstep-run for more than one rank.
The keys are in docs/config.md. Exit status: 0 done, 1 failed, 2 bad input, 75 stopped and saved.
)";

fs::path default_job(Command command) {
  const bool for_language = command == Command::generate || command == Command::merge;
  return installed_file(for_language ? "configs/generate.yaml" : "configs/default.yaml");
}

struct Invocation {
  explicit Invocation(std::vector<std::string> arguments) {
    const std::map<std::string, Command> commands{
        {"train", Command::train}, {"eval", Command::eval},         {"predict", Command::predict},
        {"check", Command::check}, {"generate", Command::generate}, {"merge", Command::merge}};
    if (!arguments.empty() && (commands.contains(arguments[0]) || arguments[0] == "doctor")) {
      doctor = arguments[0] == "doctor";
      command = doctor ? Command::check : commands.at(arguments[0]);
      arguments.erase(arguments.begin());
    }
    // A folder of a sweep may have "=" in its name.
    std::error_code absent;
    if (!arguments.empty() && (arguments[0].find('=') == std::string::npos ||
                               fs::is_regular_file(arguments[0], absent))) {
      file = arguments[0];
      arguments.erase(arguments.begin());
    }
    overrides = std::move(arguments);
  }

  void load(JobDefinition& job) const {
    if (!file.empty() && !exists(file) && !file.has_extension()) {
      throw std::invalid_argument(
          fmt::format("\"{}\" is neither a command nor a file.\n{}", file.string(), kUsage));
    }
    job.load(command, file.empty() ? default_job(command) : to_path(file), overrides, file.empty());
  }

  Command command = Command::train;
  bool doctor = false;
  fs::path file;
  std::vector<std::string> overrides;
};

GroupOptions group_options(const Settings::Distributed& config) {
  const std::map<std::string, Backend> backends{{"auto", Backend::automatic},
                                                {"nccl", Backend::nccl},
                                                {"mpi", Backend::mpi},
                                                {"shm", Backend::shm}};
  GroupOptions options{.backend = backends.at(config.backend)};
  if (config.timeout_s) options.timeout = std::chrono::duration<double>(*config.timeout_s);
  return options;
}

int run_command(RunContext& run, Signals& signals) {
  if (run.command() == Command::train) return train(run, signals);
  if (run.command() == Command::check) return check(run);
  if (run.command() == Command::merge) return merge(run);
  return run.command() == Command::eval ? evaluate(run) : predict(run);
}

}  // namespace

// The path starts from this library, because a user's executable may be installed anywhere.
fs::path installed_file(const fs::path& name) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&default_job), &library);
  const fs::path folder = fs::canonical(library.dli_fname).parent_path();
  return (folder / LOCKSTEP_PREFIX_FROM_LIBRARY / "share/lockstep" / name).lexically_normal();
}

}  // namespace trainer

Trainer& Trainer::add_classifier(const std::string& name,
                                 std::function<detail::Classifier(const ClassifierShape&)> make) {
  struct Factory final : trainer::ModelFactory {
    explicit Factory(std::function<detail::Classifier(const ClassifierShape&)> make)
        : make(std::move(make)) {}

    trainer::Model build(trainer::Context& /*context*/, const ClassifierShape& shape) override {
      auto [module, forward, head] = make(shape);
      return {std::move(module), std::move(forward), std::move(head)};
    }

    std::function<detail::Classifier(const ClassifierShape&)> make;
  };
  return register_model<Factory>(name, "classify", std::move(make));
}

int Trainer::main(int argc, const char* const* argv) const {
  using namespace trainer;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto asks = [&](const char* flag) { return std::ranges::count(arguments, flag) > 0; };
  if (asks("-h") || asks("--help") || asks("--version")) {
    std::cout << (asks("--version") ? versions() : kUsage);
    return 0;
  }
  // These outlive the `try`, so that the other ranks hear what `report` has to say.
  Signals signals;
  std::optional<ProcessGroup> group;
  std::optional<JobDefinition> job;
  try {
    const Invocation invocation(arguments);
    group = init_process_group([&] {
      invocation.load(job.emplace(with_built_in_parts(registry_)));
      return group_options(job->settings.distributed);
    });
    signals.set_rank(group->rank());
    if (invocation.doctor) return doctor(*group);
    RunContext run(*group, *job, invocation.command);
    return run_command(run, signals);
  } catch (const std::exception& error) {
    signals.let_signal_end_process();
    const int status = report(error);
    if (job && is_out_of_memory(error)) job->terminal.log("Out of memory. " + memory_advice(*job));
    return status;
  }
}

}  // namespace lockstep
