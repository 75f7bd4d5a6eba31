#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include <c10/core/Stream.h>

#include <lockstep/data/dataset.h>

namespace lockstep::data {

/// Loads batches ahead of their use and hands them out in order, on the device. It holds at most
/// one batch more than it has workers. For a GPU those wait in pinned memory, and each is copied on
/// a side stream when its turn comes.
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
  Batch load(Request request) const;
  void upload(Batch& batch) const;
  void ask_for_more();
  void work();

  const Dataset& dataset_;
  Source source_;
  c10::Device device_;
  std::optional<c10::Stream> copy_stream_;
  std::deque<std::future<Batch>> ahead_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<Batch()>> waiting_;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace lockstep::data
