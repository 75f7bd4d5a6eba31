#include "signals.h"

#include <condition_variable>
#include <csignal>
#include <iostream>
#include <mutex>

namespace lockstep::trainer {
namespace {

constexpr std::chrono::milliseconds kTimeBetweenLooks{100};
// In this time, a rank that has had a signal has told the others.
constexpr std::chrono::milliseconds kTimeToTell{250};

}  // namespace

Signals::Signals() : watcher_([this](const std::stop_token& taken_over) { watch(taken_over); }) {
  // A file that outgrows `ulimit -f` is then a failed write like any other.
  std::signal(SIGXFSZ, SIG_IGN);
}

void Signals::watch(const std::stop_token& taken_over) const {
  std::mutex mutex;
  std::condition_variable_any wake;
  std::unique_lock lock(mutex);
  const auto is_taken_over_within = [&](std::chrono::milliseconds time) {
    return wake.wait_for(lock, taken_over, time, [&] { return taken_over.stop_requested(); });
  };
  while (!StopSignals::pending()) {
    if (is_taken_over_within(kTimeBetweenLooks)) return;
  }
  if (is_taken_over_within(kTimeToTell)) return;
  if (speaks_)
    std::cerr << "Stopped by a signal. The same command goes on from what has been saved.\n";
  // Rank 0 gets time to print, because a launcher may kill it as soon as another rank exits.
  std::this_thread::sleep_for(kTimeToTell);
  std::_Exit(kStoppedBySignal);
}

const StopSignals& Signals::take_over() {
  watcher_ = {};
  return stop_;
}

void Signals::let_signal_end_process() {
  if (watcher_.joinable() && StopSignals::pending()) watcher_.join();
}

}  // namespace lockstep::trainer
