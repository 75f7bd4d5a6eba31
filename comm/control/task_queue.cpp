#include "task_queue.h"

#include <algorithm>

namespace lockstep::detail {

TaskQueue::~TaskQueue() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  thread_.join();
}

TaskQueue::Ticket TaskQueue::push(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  tasks_.push_back(std::move(task));
  return ++pushed_;
}

void TaskQueue::start(Ticket ticket) {
  {
    const std::scoped_lock lock(mutex_);
    started_ = std::max(started_, ticket);
  }
  has_work_.notify_one();
}

void TaskQueue::wait(Ticket ticket) {
  std::unique_lock lock(mutex_);
  while (finished_ < ticket) {
    if (error_) std::rethrow_exception(error_);
    if (running_) {
      has_finished_.wait(lock);
    } else {
      run_next(lock);
    }
  }
  if (finished_ < started_) has_work_.notify_one();
}

bool TaskQueue::done(Ticket ticket) const {
  const std::scoped_lock lock(mutex_);
  return finished_ >= ticket;
}

void TaskQueue::drain() {
  std::unique_lock lock(mutex_);
  while (finished_ < pushed_ && !error_) running_ ? has_finished_.wait(lock) : run_next(lock);
  tasks_.clear();
  finished_ = pushed_;
  error_ = nullptr;
}

void TaskQueue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock,
                   [this] { return stopping_ || (finished_ < started_ && !running_ && !error_); });
    if (stopping_) return;
    run_next(lock);
  }
}

void TaskQueue::run_next(std::unique_lock<std::mutex>& lock) {
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  running_ = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    task();
  } catch (...) {
    error = std::current_exception();
  }
  task = nullptr;
  lock.lock();
  running_ = false;
  error_ = error;
  if (!error) ++finished_;
  has_finished_.notify_all();
}

}  // namespace lockstep::detail
