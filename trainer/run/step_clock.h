#pragma once

#include <chrono>
#include <deque>

#include <lockstep/core/trace.h>
#include <lockstep/trainer/record.h>

namespace lockstep::trainer {

/// Where the time of the steps since the last line went. On a GPU a phase lasts from when the GPU
/// starts its work until it ends it, so `data` is the time for which the GPU had nothing to do.
class StepClock {
 public:
  enum Phase : uint8_t { data, forward, backward, optimizer };

  explicit StepClock(c10::Device device) : device_(device) {}

  /// If set, it gets a span for each phase.
  std::optional<Trace> trace;

  template <class Work>
  auto time(Phase phase, const Work& work) {
    const Scope span = trace ? trace->span(kNames[phase]) : nullptr;
    Timestamp begin(device_);
    const auto stop = [&] { unread_.push_back({phase, std::move(begin), Timestamp(device_)}); };
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      stop();
    } else {
      auto result = work();
      stop();
      return result;
    }
  }

  void count_step() {
    ++steps_;
    while (!unread_.empty() && unread_.front().end.reached()) read_oldest();
  }

  /// Adds the means to a record, and starts anew. It waits for the device.
  void report(Record& record) {
    while (!unread_.empty()) read_oldest();
    const std::chrono::duration<double, std::milli> whole = Clock::now() - since_;
    record.values.emplace_back("step_ms", whole.count() / steps_);
    for (size_t phase = 0; phase < kNames.size(); ++phase) {
      record.values.emplace_back(std::string(kNames[phase]) + "_ms", spent_[phase] / steps_);
    }
    restart();
  }

  void restart() {
    unread_.clear();
    spent_ = {};
    steps_ = 0;
    since_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Timestamp = lockstep::detail::Timestamp;

  struct Interval {
    Phase phase;
    Timestamp begin;
    Timestamp end;
  };

  static constexpr std::array kNames{"data", "forward", "backward", "optimizer"};

  void read_oldest() {
    const auto& [phase, begin, end] = unread_.front();
    spent_[phase] += end.milliseconds_since(begin);
    unread_.pop_front();
  }

  c10::Device device_;
  std::deque<Interval> unread_;
  std::array<double, 4> spent_{};
  double steps_ = 0;
  Clock::time_point since_ = Clock::now();
};

}  // namespace lockstep::trainer
