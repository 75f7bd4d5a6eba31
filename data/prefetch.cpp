#include "prefetch.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::data {

Prefetcher::Prefetcher(const Dataset& dataset, Source source, c10::Device device, int workers)
    : dataset_(dataset), source_(std::move(source)), device_(device) {
  for (int worker = 0; worker < workers; ++worker) workers_.emplace_back([this] { work(); });
}

Prefetcher::~Prefetcher() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  has_work_.notify_all();
}

Prefetcher::Loaded Prefetcher::load(Request request) const {
  if (device_.is_cpu()) return {dataset_.load(request), {}};
  // The guard also keeps this thread, and the pinning, off GPU 0.
  const c10::Stream side =
      c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
  const c10::StreamGuard guard(side);
  request.pinned = true;
  Loaded loaded{dataset_.load(request), c10::Event(device_.type())};
  Batch& batch = loaded.batch;
  batch.input = batch.input.to(device_, /*non_blocking=*/true);
  if (!batch.labels_stay_on_host) batch.labels = batch.labels.to(device_, /*non_blocking=*/true);
  loaded.copied->record(side);
  return loaded;
}

void Prefetcher::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    auto task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

void Prefetcher::ask_for_more() {
  while (ahead_.size() <= workers_.size()) {
    std::optional<Request> request = source_();
    if (!request) return;
    std::packaged_task<Loaded()> task(
        [this, request = std::move(*request)] { return load(request); });
    ahead_.push_back(task.get_future());
    if (workers_.empty()) return task();
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(task));
    has_work_.notify_one();
  }
}

Batch Prefetcher::next() {
  ask_for_more();
  std::future<Loaded> first = std::move(ahead_.at(0));
  ahead_.pop_front();
  Loaded loaded = first.get();
  if (loaded.copied) {
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    loaded.copied->block(stream);
    // Or the allocator would hand their memory back to the side stream while it is still in use.
    for (const at::Tensor& tensor : {loaded.batch.input, loaded.batch.labels}) {
      if (!tensor.is_cpu()) tensor.record_stream(stream);
    }
  }
  return std::move(loaded.batch);
}

}  // namespace lockstep::data
