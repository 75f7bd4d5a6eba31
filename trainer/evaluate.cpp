#include <fmt/format.h>

#include <lockstep/trainer/feed.h>
#include <lockstep/trainer/reports/html.h>
#include <lockstep/trainer/reports/progress.h>

namespace lockstep::trainer {

Validation validate(const Run& run, int64_t step) {
  Task& task = *run.task;
  const at::NoGradGuard no_grad;
  const Autocast autocast(run.group.device(), dtype_named(run.config.train.precision));
  task.model->eval();
  Scores scores;
  Feed feed = Feed::for_validation(run);
  for (int64_t index = 1; index <= feed.last_step(); ++index) {
    for (int64_t left = feed.micro_batches(index); left > 0; --left) {
      const data::Batch batch = feed.next();
      const at::Tensor loss_sum = task.loss_sum(batch, 0, scores);
      scores["loss"].add(loss_sum, batch.count);
    }
    feed.check_unreadable(index);
    // Or a fast rank would wait out the others' whole shares in one collective, and time out.
    run.group.barrier();
  }
  task.model->train();
  Validation result{{.split = "val", .step = step}, task.take_outcomes(run.group)};
  add_scores(run.group, scores, result.record);
  return result;
}

int evaluate(Run& run, Command command) {
  const std::filesystem::path& folder = run.config.output;
  run.on_rank_zero([&] { create_output_folder(run.config); });
  const DistributedDataParallel placed = run.place_model();
  const auto [record, outcomes] = validate(run, run.task->weights_step);
  run.on_rank_zero([&] {
    if (command == Command::predict) {
      write_predictions(folder, outcomes.value());
      run.say(fmt::format("Wrote {} predictions to {}.", record.count,
                          (folder / "predictions.csv").string()));
      return;
    }
    MetricsLog(folder).write(record);
    if (outcomes) write_class_tables(folder, *outcomes);
    write_report(folder, run.config.all, outcomes);
    run.say(describe_validation(record, run.task->unit));
    run.say(fmt::format("See {}.", (folder / "report.html").string()));
  });
  return 0;
}

}  // namespace lockstep::trainer
