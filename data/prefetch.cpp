#include "prefetch.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::data {
namespace {

// The allocator caches memory for each stream apart, so all prefetchers of a GPU share one. There
// is a new prefetcher for each validation.
c10::Stream copy_stream_of(c10::Device device) {
  static std::mutex mutex;
  static std::unordered_map<c10::Device, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  if (!streams.contains(device)) {
    streams.emplace(device,
                    c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
  return streams.at(device);
}

}  // namespace

Prefetcher::Prefetcher(const Dataset& dataset, Source source, c10::Device device, int workers)
    : dataset_(dataset), source_(std::move(source)), device_(device) {
  if (!device.is_cpu()) copy_stream_ = copy_stream_of(device);
  for (int worker = 0; worker < workers; ++worker) workers_.emplace_back([this] { work(); });
}

Prefetcher::~Prefetcher() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  has_work_.notify_all();
}

Batch Prefetcher::load(Request request) const {
  // A new thread starts out on GPU 0, where pinning would create a context.
  const c10::DeviceGuard guard(device_);
  request.pinned = !device_.is_cpu();
  Batch batch = dataset_.load(request);
  for (auto& [name, tensor] : batch.tensors) {
    if (request.pinned && !batch.on_host.contains(name) && tensor.numel() > 0 &&
        !tensor.is_pinned())
      tensor = tensor.contiguous().pin_memory();
  }
  return batch;
}

// The host is ahead of the GPU, so the copy runs beside the step before.
void Prefetcher::upload(Batch& batch) const {
  const c10::impl::VirtualGuardImpl streams(device_.type());
  const c10::Stream consumer = streams.getStream(device_);
  const c10::StreamGuard guard(*copy_stream_);
  for (auto& [name, tensor] : batch.tensors) {
    if (batch.on_host.contains(name)) continue;
    tensor = tensor.to(device_, /*non_blocking=*/true);
    // Or the allocator would give its memory to the next copy while it is still in use.
    tensor.record_stream(consumer);
  }
  c10::Event copied(device_.type());
  copied.record(*copy_stream_);
  copied.block(consumer);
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
    std::packaged_task<Batch()> task(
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
  std::future<Batch> first = std::move(ahead_.at(0));
  ahead_.pop_front();
  Batch batch = first.get();
  if (copy_stream_) upload(batch);
  return batch;
}

}  // namespace lockstep::data
