#pragma once

#include <lockstep/trainer/reports/metrics_log.h>
#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// Rank 0 writes metrics.jsonl and TensorBoard's events.
class MetricsLogger final : public Callback {
 public:
  /// `is_past` says, at the start, which of the log's lines will not be written again.
  MetricsLogger(const RunContext& run, std::function<bool(const Record&)> is_past)
      : run_(run), is_past_(std::move(is_past)) {}

  void on_train_start(Loop& loop) override;
  void on_log(Loop& loop, const Record& record) override;

 private:
  const RunContext& run_;
  std::function<bool(const Record&)> is_past_;
  std::optional<MetricsLog> log_;
};

/// Prints the run's progress.
class Console final : public Callback {
 public:
  explicit Console(const RunContext& run) : run_(run) {}

  void on_log(Loop& loop, const Record& record) override;

 private:
  const RunContext& run_;
};

}  // namespace lockstep::trainer
