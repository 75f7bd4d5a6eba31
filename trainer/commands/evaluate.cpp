#include <unistd.h>

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/trainer/commands/commands.h>
#include <lockstep/trainer/reports/metrics_log.h>
#include <lockstep/trainer/reports/page.h>
#include <lockstep/trainer/reports/progress.h>
#include <lockstep/trainer/reports/section.h>
#include <lockstep/trainer/run/output_folder.h>
#include <lockstep/trainer/run/validation.h>

namespace lockstep::trainer {
namespace {

namespace fs = std::filesystem;

bool may_write_in(const fs::path& output) {
  std::error_code refused;
  fs::create_directories(output, refused);
  const fs::path log = output / "metrics.jsonl";
  return access(output.c_str(), W_OK) == 0 && (access(log.c_str(), W_OK) == 0 || errno == ENOENT);
}

// Weights that the run has left behind are taken only if the command names them. Returns their
// step.
int64_t check_weights_are_current(const RunContext& run) {
  const int64_t step = step_of_weights(run.weights_path());
  const int64_t reached = run.newest_checkpoint();
  std::error_code absent;
  const fs::path relative = fs::relative(run.weights_path(), run.settings.output, absent);
  const bool of_run = !relative.empty() && *relative.begin() != "..";
  const bool is_behind = of_run ? step > 0 && step < reached : reached > 0;
  run.group().together([&] {
    if (!is_behind || run.config().is_on_command_line("model.weights") ||
        run.config().is_on_command_line("model.adapter"))
      return;
    run.config().refuse(
        "model.weights",
        fmt::format(
            "these would be {}, but the run in {} has gone past them, to step {}. Let it "
            "finish, or name the weights that you mean in model.weights on the command line.",
            of_run ? fmt::format("the weights of step {}", step) : "the starting weights",
            run.settings.output.string(), reached));
  });
  return step;
}

// A run of lockstep 0.1 has its tables only where eval is about to write.
void keep_training_tables(const fs::path& output) {
  if (io::is_there(output / "run.json") || !io::is_there(output / "checkpoints") ||
      !create_directory(output / kValidationFolder))
    return;
  for (const char* name : {"per_class.csv", "confusion.csv"}) {
    if (io::is_there(output / name))
      fs::copy_file(output / name, output / kValidationFolder / name);
  }
}

void write_scores(const RunContext& run, const Record& record) {
  const fs::path& output = run.settings.output;
  keep_training_tables(output);
  MetricsLog(output).write(record);
  const Section section(*run.task);
  section.write_files(output);
  Summary summary = Summary::read(output);
  if (summary.status.empty())
    summary = {.settings = run.config().all(), .unreported = run.task->unreported};
  summary.add_warnings(run.job.terminal.take_warnings());
  write_report(output, summary, section.html());
}

}  // namespace

int evaluate(RunContext& run) {
  const fs::path& output = run.settings.output;
  const int64_t step = check_weights_are_current(run);
  const DistributedDataParallel placed = run.place_model();
  Record record = validate(run, step);
  const bool held_out = run.val_path().empty();
  record.labels = {{"command", "eval"},
                   {"data", held_out ? "the validation part of " + run.train_path().string()
                                     : run.val_path().string()},
                   {"weights", run.weights_path().string()}};
  run.say(describe_validation(record, run.task->unit));
  run.on_rank_zero([&] {
    if (!may_write_in(output))
      return run.say(fmt::format("{} is read-only, so nothing was written.", output.string()));
    write_scores(run, record);
    run.say(fmt::format("See {}.", (output / "report.html").string()));
  });
  return 0;
}

int predict(RunContext& run) {
  const fs::path& output = run.settings.output;
  check_weights_are_current(run);
  run.on_rank_zero([&] {
    // Its task writes no file for a prompt on the command line.
    if (run.command() == Command::generate) return;
    io::create_folder(output);
    if (access(output.c_str(), W_OK) == 0) return;
    run.config().refuse(
        "output", fmt::format("{} is read-only. Choose another output, and pass model.weights={}.",
                              output.string(), run.weights_path().string()));
  });
  const DistributedDataParallel placed = run.place_model();
  for_each_val_batch(run, [&](const data::Batch& batch) { run.task->predict(batch, output); });
  run.say(run.task->finish_predictions(run.group(), output));
  return 0;
}

int merge(RunContext& run) {
  const fs::path folder = run.settings.output / "merged";
  io::Metadata metadata = run.config().saved();
  metadata["step"] = std::to_string(check_weights_are_current(run));
  run.on_rank_zero([&] {
    if (io::is_there(folder / run.task->outputs[0]))
      run.config().refuse(
          "output", fmt::format("{} holds a model already. Remove it, or choose another output.",
                                folder.string()));
    io::create_folder(folder);
  });
  const DistributedDataParallel placed = run.place_model();
  run.task->save(run.group(), folder, metadata);
  run.say(fmt::format("The merged model is in {}.", folder.string()));
  return 0;
}

}  // namespace lockstep::trainer
