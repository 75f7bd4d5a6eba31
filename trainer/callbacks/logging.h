#pragma once

#include <lockstep/trainer/reports/progress.h>
#include <lockstep/trainer/run/run.h>

namespace lockstep::trainer {

/// Rank 0 writes metrics.jsonl and TensorBoard's events.
class MetricsLogger final : public Callback {
 public:
  /// `validation_due` says, at the start, whether that step's validation will be taken again.
  MetricsLogger(const Run& run, const bool& validation_due)
      : run_(run), validation_due_(validation_due) {}

  void on_train_start(Loop& loop) override;
  void on_log(Loop& loop, const Record& record) override;

 private:
  const Run& run_;
  const bool& validation_due_;
  std::optional<MetricsLog> log_;
};

/// Prints the run's progress.
class Console final : public Callback {
 public:
  explicit Console(bool prints) : prints_(prints) {}

  void on_train_start(Loop& loop) override;
  void on_log(Loop& loop, const Record& record) override;
  void say(const std::string& line);

 private:
  bool prints_;
  std::optional<Progress> progress_;
};

}  // namespace lockstep::trainer
