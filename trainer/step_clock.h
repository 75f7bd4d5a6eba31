#pragma once

#include <chrono>

#include <lockstep/core/trace.h>
#include <lockstep/trainer/reports/metrics_log.h>

namespace lockstep::trainer {

/// Where the time of the steps since the last line went, by the host's clock.
class StepClock {
 public:
  enum Phase : uint8_t { data, forward, backward, optimizer };

  /// If set, it gets a span for each phase.
  std::optional<Trace> trace;

  template <class Work>
  auto time(Phase phase, const Work& work) {
    const Scope span = trace ? trace->span(kNames[phase]) : nullptr;
    const Scope stop(nullptr,
                     [&, start = Clock::now()](void*) { spent_[phase] += Clock::now() - start; });
    return work();
  }

  void count_step() { ++steps_; }

  /// Adds the means to a record, and starts anew.
  void report(Record& record) {
    record.values.emplace_back("step_ms", Milliseconds(Clock::now() - since_).count() / steps_);
    for (size_t phase = 0; phase < kNames.size(); ++phase) {
      record.values.emplace_back(std::string(kNames[phase]) + "_ms",
                                 spent_[phase].count() / steps_);
    }
    restart();
  }

  void restart() {
    spent_ = {};
    steps_ = 0;
    since_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::duration<double, std::milli>;

  static constexpr std::array kNames{"data", "forward", "backward", "optimizer"};

  std::array<Milliseconds, 4> spent_{};
  double steps_ = 0;
  Clock::time_point since_ = Clock::now();
};

}  // namespace lockstep::trainer
