#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace lockstep::detail {

/// Runs tasks one at a time, in order. A background thread runs them while their owner does other
/// work; a thread that waits for one runs them itself, which saves two thread switches.
/// The first exception fails that task and all later ones.
class TaskQueue {
 public:
  using Ticket = uint64_t;

  TaskQueue() : thread_([this] { serve(); }) {}
  /// Drops the tasks that have not started.
  ~TaskQueue();

  /// Adds a task. It runs when somebody waits for it or for a later one, or after `start`.
  Ticket push(std::function<void()> task);
  /// Has the background thread run everything up to `ticket`.
  void start(Ticket ticket);
  void wait(Ticket ticket);
  bool done(Ticket ticket) const;
  /// Runs all tasks up to the first that fails, and drops the rest. The queue then works again.
  void drain();

 private:
  void serve();
  void run_next(std::unique_lock<std::mutex>& lock);

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_finished_;
  std::deque<std::function<void()>> tasks_;
  Ticket pushed_ = 0;
  Ticket started_ = 0;
  Ticket finished_ = 0;
  bool running_ = false;
  bool stopping_ = false;
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace lockstep::detail
