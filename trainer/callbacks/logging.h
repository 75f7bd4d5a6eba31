#pragma once

#include <lockstep/trainer/reports/metrics_log.h>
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
  explicit Console(const Run& run) : run_(run) {}

  void on_log(Loop& loop, const Record& record) override;

 private:
  const Run& run_;
};

}  // namespace lockstep::trainer
