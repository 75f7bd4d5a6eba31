#include "logging.h"

#include <iostream>

namespace lockstep::trainer {

void MetricsLogger::on_train_start(Loop& loop) {
  const auto is_past = [&](const Record& record) {
    return record.step < loop.step() ||
           (record.step == loop.step() && !(validation_due_ && record.split == "val"));
  };
  run_.on_rank_zero([&] { log_.emplace(run_.settings.output, is_past); });
}

void MetricsLogger::on_log(Loop& /*loop*/, const Record& record) {
  if (log_) log_->write(record);
}

void Console::on_train_start(Loop& loop) {
  if (prints_) progress_.emplace(loop.total_steps(), loop.steps_per_epoch(), loop.task().unit);
}

void Console::on_log(Loop& /*loop*/, const Record& record) {
  if (progress_) progress_->show(record);
}

void Console::say(const std::string& line) {
  if (progress_) return progress_->say(line);
  if (prints_) std::cout << line + "\n" << std::flush;
}

}  // namespace lockstep::trainer
