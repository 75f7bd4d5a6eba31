#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include <c10/core/Event.h>

#include <lockstep/data/dataset.h>

namespace lockstep::data {

/// Loads batches ahead of their use and hands them out in order, on the device. For a GPU they go
/// through pinned memory and a side stream. It holds at most one batch more than it has workers.
class Prefetcher {
 public:
  /// Gives the next request, or nothing at the end. It is called on the owner's thread.
  using Source = std::function<std::optional<Request>()>;

  /// Without workers, `next` does the loading.
  Prefetcher(const Dataset& dataset, Source source, c10::Device device, int workers);
  ~Prefetcher();

  /// Throws what the loading threw. There must be a request left.
  Batch next();

 private:
  struct Loaded {
    Batch batch;
    std::optional<c10::Event> copied;
  };

  Loaded load(Request request) const;
  void ask_for_more();
  void work();

  const Dataset& dataset_;
  Source source_;
  c10::Device device_;
  std::deque<std::future<Loaded>> ahead_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<Loaded()>> waiting_;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace lockstep::data
