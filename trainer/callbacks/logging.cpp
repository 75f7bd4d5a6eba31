#include "logging.h"

#include <lockstep/trainer/reports/progress.h>

namespace lockstep::trainer {

void MetricsLogger::on_train_start(Loop& /*loop*/) {
  run_.on_rank_zero([&] { log_.emplace(run_.settings.output, is_past_); });
}

void MetricsLogger::on_log(Loop& /*loop*/, const Record& record) {
  if (log_) log_->write(record);
}

void Console::on_log(Loop& loop, const Record& record) {
  const std::string& unit = loop.task().unit;
  if (record.split != "train") return run_.say(describe_validation(record, unit));
  if (run_.group().rank() != 0) return;
  run_.job.terminal.show_status(
      describe_step(record, loop.total_steps(), loop.steps_per_epoch(), unit));
}

}  // namespace lockstep::trainer
