#include "device_queue.h"

namespace lockstep::detail {

void DeviceQueue::push(Entry entry) {
  const std::scoped_lock lock(mutex_);
  entries_.push_back(std::move(entry));
  if (!thread_.joinable() && !stopping_) thread_ = std::thread([this] { run(); });
}

std::optional<RankStatus> DeviceQueue::oldest() const {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return {};
  return RankStatus{.sequence = entries_.front().sequence, .call = describe(entries_.front().call)};
}

void DeviceQueue::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  hurry();
  if (thread_.joinable()) thread_.join();
}

void DeviceQueue::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    bool finished = false;
    if (!entries_.empty()) {
      // Only this thread removes entries, and adding one to a deque moves no other.
      Entry& entry = entries_.front();
      lock.unlock();
      try {
        finished = entry.finished();
      } catch (const std::exception& error) {
        return on_failure_(entry.call, error);
      }
      // What it holds may call CUDA as it ends, so that too happens outside the lock.
      if (finished) entry.finished = {};
      lock.lock();
    }
    if (finished) {
      entries_.pop_front();
    } else if (!stopping_) {
      wake_.wait_for(lock, std::chrono::milliseconds(50));
    }
  }
}

}  // namespace lockstep::detail
