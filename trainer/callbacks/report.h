#pragma once

#include <lockstep/trainer/reports/summary.h>
#include <lockstep/trainer/run/run_context.h>

namespace lockstep::trainer {

/// Rank 0 writes what the task's metrics have to report of each validation.
class ValidationTables final : public Callback {
 public:
  explicit ValidationTables(const RunContext& run) : run_(run) {}

  void on_validation_end(Loop& loop, Record& record) override;

 private:
  const RunContext& run_;
};

/// Rank 0 writes run.json and report.html at the start, now and then, and at any end.
class ReportWriter final : public Callback {
 public:
  /// `changes` is read at the start.
  ReportWriter(const RunContext& run, const std::vector<Change>& changes)
      : run_(run), changes_(changes) {}

  void on_train_start(Loop& loop) override;
  void on_log(Loop& loop, const Record& record) override;
  void on_train_end(Loop& loop) override;
  void on_exit(Loop& loop, Ending ending, const std::string& error) override;

 private:
  using Clock = std::chrono::steady_clock;

  /// Collective. Moves the new warnings of all ranks into the summary.
  void keep_warnings();
  void write(int64_t step);

  const RunContext& run_;
  const std::vector<Change>& changes_;
  std::optional<Summary> summary_;
  Clock::time_point next_write_;
  Clock::duration last_took_{};
};

}  // namespace lockstep::trainer
