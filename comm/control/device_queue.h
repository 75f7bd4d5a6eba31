#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include <lockstep/comm/control/progress.h>

namespace lockstep::detail {

/// The collectives that a GPU has been given, and has not been seen to finish. Asking CUDA about
/// one can hang. So a thread of this queue's own does the asking, and the watchdog never waits for
/// an answer. A collective that gets none times out like any that is stuck.
class DeviceQueue {
 public:
  struct Entry {
    uint64_t sequence;
    Call call;
    /// Throws if the collective has failed.
    std::function<bool()> finished;
  };
  /// It is called on the queue's thread, which then asks no more.
  using OnFailure = std::function<void(const Call& call, const std::exception& error)>;

  explicit DeviceQueue(OnFailure on_failure) : on_failure_(std::move(on_failure)) {}
  ~DeviceQueue() { stop(); }

  void push(Entry entry);
  /// It may have finished a moment ago.
  std::optional<RankStatus> oldest() const;
  /// Has the thread ask at once, and not at its next turn.
  void hurry() { wake_.notify_one(); }
  /// Waits for the thread's last question to be answered.
  void stop();

 private:
  void run();

  OnFailure on_failure_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Entry> entries_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep::detail
