#include "streams.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include <lockstep/simulator/machine/gpus.h>

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name
  int gpu = 0;
  bool blocking = false;
  /// Its place in the vector clocks. LibTorch creates far more streams than it uses, so a stream
  /// gets one at its first use.
  std::optional<size_t> index = {};
  lockstep::simulator::VectorClock clock = {};
  std::deque<lockstep::simulator::Launch> queue = {};
  uint64_t finished = 0;
  bool running = false;
  bool has_thread = false;
  bool has_collectives = false;
  std::condition_variable has_work = {};
  std::unique_ptr<lockstep::simulator::Graph> capture = {};
};

namespace lockstep::simulator {
namespace {

using Stream = CUstream_st;
using Lock = std::unique_lock<std::mutex>;

// A real host blocks too, once about this many launches are pending.
constexpr size_t kLongestQueue = 1024;

struct Streams {
  std::mutex mutex;
  std::condition_variable progress;
  std::map<int, Stream> defaults;
  std::vector<Stream*> in_use;
  RaceDetector races;
  /// What a thread has waited for comes before whatever any thread launches afterwards.
  VectorClock synchronized;
  /// That, and what the threads that freed memory had found finished by asking.
  VectorClock seen_by_allocator;
  int computing = 0;
  bool stopped = false;
};

Streams& streams() { return immortal<Streams>(); }

// What one thread has learnt from queries. That orders only its own launches: watchdog threads ask
// all the time, and would hide the other threads' races by luck.
struct Queries {
  VectorClock asked;
  VectorClock finished;
};

Queries& queries() {
  // Leaked, since the main thread's is still used after its thread-local objects are destroyed.
  thread_local auto* const own = new Queries;
  return *own;
}

Stream& resolve(cudaStream_t handle) {
  const bool is_default =
      handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  Stream& stream = is_default ? streams().defaults[current_gpu()] : *handle;
  if (!stream.index) {
    if (is_default) stream.gpu = current_gpu();
    stream.index = streams().in_use.size();
    streams().in_use.push_back(&stream);
  }
  return stream;
}

Event present_end(Stream& stream) {
  return {.gpu = stream.gpu, .stream = &stream, .clock = stream.clock};
}

uint64_t number_of(const Event& event) { return event.clock.of(*event.stream->index); }

bool has_finished(const Event& event) {
  return event.stream == nullptr || event.stream->finished >= number_of(event);
}

void run_next(Stream& stream, Lock& lock) {
  Launch work = std::move(stream.queue.front());
  stream.queue.pop_front();
  stream.running = true;
  streams().computing += work.waits ? 0 : 1;
  lock.unlock();
  try {
    std::exchange(work.run, {})();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    fail_on_device(fmt::format("{} failed: {}", work.name, text.substr(0, text.find('\n'))));
  }
  lock.lock();
  streams().computing -= work.waits ? 0 : 1;
  stream.running = false;
  ++stream.finished;
  streams().progress.notify_all();
}

[[noreturn]] void serve(Stream& stream) {
  Lock lock(streams().mutex);
  while (true) {
    stream.has_work.wait(
        lock, [&] { return !stream.queue.empty() && !stream.running && !streams().stopped; });
    run_next(stream, lock);
  }
}

// The launch has been counted in the stream's clock already.
void enqueue(Stream& stream, Launch work, Lock& lock) {
  const bool at_once = stream.queue.empty() && !stream.running && !work.waits;
  stream.queue.push_back(std::move(work));
  if (at_once) run_next(stream, lock);
  if (stream.queue.empty()) return;
  if (!std::exchange(stream.has_thread, true)) std::thread(serve, std::ref(stream)).detach();
  stream.has_work.notify_one();
  streams().progress.wait(lock, [&] { return stream.queue.size() < kLongestQueue; });
}

void wait_for(Stream& stream, const Event& event, Lock& lock) {
  stream.clock.merge(event.clock);
  if (has_finished(event) || event.stream == &stream) return;
  stream.clock.tick(*stream.index);
  const auto wait = [event] {
    Lock own(streams().mutex);
    streams().progress.wait(own, [&] { return has_finished(event); });
  };
  enqueue(stream, {.name = "a wait for an event", .run = wait, .waits = true}, lock);
}

// Puts the stream after all that its next launch comes after without an event.
void order_implicitly(Stream& stream, Lock& lock) {
  stream.clock.merge(streams().synchronized);
  stream.clock.merge(queries().finished);
  const Stream* const default_stream = &streams().defaults[stream.gpu];
  // By index, since waiting releases the lock and the list may grow.
  for (size_t index = 0; index < streams().in_use.size(); ++index) {  // NOLINT(*-loop-convert)
    Stream& other = *streams().in_use[index];
    if ((stream.blocking && &other == default_stream) ||
        (other.blocking && other.gpu == stream.gpu && &stream == default_stream)) {
      wait_for(stream, present_end(other), lock);
    }
  }
}

void block_host(const std::vector<Event>& events, Lock& lock) {
  Streams& all = streams();
  bool is_news = false;
  for (const Event& event : events) {
    if (event.stream == nullptr) continue;
    is_news |= all.synchronized.of(*event.stream->index) < number_of(event);
    all.progress.wait(lock, [&] { return has_finished(event); });
    all.synchronized.merge(event.clock);
  }
  report().host_syncs += is_news ? 1 : 0;
  all.seen_by_allocator.merge(all.synchronized);
  all.races.forget(all.synchronized);
}

}  // namespace

cudaStream_t create_stream(bool blocking) {
  return new Stream{.gpu = current_gpu(), .blocking = blocking};
}

int gpu_of(cudaStream_t stream) {
  const Lock lock(streams().mutex);
  return resolve(stream).gpu;
}

void launch(cudaStream_t handle, Launch work) {
  Lock lock(streams().mutex);
  Stream& stream = resolve(handle);
  if (stream.capture) return stream.capture->launches.push_back(std::move(work));
  stream.has_collectives |= work.name.starts_with("nccl");
  order_implicitly(stream, lock);
  stream.clock.tick(*stream.index);
  for (const std::string& race :
       streams().races.launch(*stream.index, stream.clock, work.name, std::move(work.accesses))) {
    fault(race);
  }
  enqueue(stream, std::move(work), lock);
}

std::unique_ptr<Graph>& capture_of(cudaStream_t stream) {
  const Lock lock(streams().mutex);
  return resolve(stream).capture;
}

void record(Event& event, cudaStream_t handle) {
  if (event.time) {
    event.time = std::make_shared<std::chrono::steady_clock::time_point>();
    launch(handle, {.name = "an event",
                    .run = [time = event.time] { *time = std::chrono::steady_clock::now(); }});
  }
  Lock lock(streams().mutex);
  Stream& stream = resolve(handle);
  order_implicitly(stream, lock);
  event.stream = &stream;
  event.clock = stream.clock;
  event.is_captured = stream.capture != nullptr;
}

void wait_for_event(cudaStream_t stream, const Event& event) {
  Lock lock(streams().mutex);
  wait_for(resolve(stream), event, lock);
}

Event end_of(cudaStream_t stream) {
  Event event;
  record(event, stream);
  return event;
}

bool query(const Event& event) {
  const Lock lock(streams().mutex);
  if (event.stream == nullptr) return true;
  const size_t index = *event.stream->index;
  // A real GPU is behind the host. Saying yes at once would order what comes next by luck, so only
  // a thread that asks again gets the true answer.
  const bool first_time =
      number_of(event) > std::max(queries().asked.of(index), streams().synchronized.of(index));
  queries().asked.raise(index, number_of(event));
  if (first_time || !has_finished(event)) return false;
  queries().finished.merge(event.clock);
  // ProcessGroupNCCL's watchdog asks, and another thread then frees the collective's tensors.
  if (event.stream->has_collectives) streams().seen_by_allocator.raise(index, number_of(event));
  return true;
}

std::optional<float> milliseconds_between(const Event& start, const Event& end) {
  const Lock lock(streams().mutex);
  if (!has_finished(start) || !has_finished(end)) return {};
  return std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
}

void synchronize(const Event& event) {
  Lock lock(streams().mutex);
  block_host({event}, lock);
}

void synchronize_gpu(int gpu) {
  Lock lock(streams().mutex);
  std::vector<Event> ends;
  for (Stream* stream : streams().in_use) {
    if (stream->gpu == gpu) ends.push_back(present_end(*stream));
  }
  block_host(ends, lock);
}

void note_allocation(const void* address, size_t bytes) {
  const Lock lock(streams().mutex);
  streams().races.allocated(address, bytes, streams().seen_by_allocator);
  std::atomic<int64_t>& peak = report().peak_allocated_bytes;
  peak = std::max(peak.load(), streams().races.allocated_bytes());
}

void note_free(const void* address) {
  const Lock lock(streams().mutex);
  streams().seen_by_allocator.merge(queries().finished);
  streams().races.freed(address);
}

void stop_streams() {
  Lock lock(streams().mutex);
  streams().stopped = true;
  streams().progress.wait(lock, [] { return streams().computing == 0; });
}

}  // namespace lockstep::simulator
