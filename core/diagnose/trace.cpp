#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/core/trace.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep {

using detail::Clock;
using detail::Timestamp;

Timestamp::Timestamp(c10::Device device) {
  if (device.is_cpu()) return;
  // LibTorch's default would be an event without timing.
  event_.emplace(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event_->record(detail::current_stream(device));
}

double Timestamp::milliseconds_since(const Timestamp& earlier) const {
  if (!event_)
    return std::chrono::duration<double, std::milli>(on_host_ - earlier.on_host_).count();
  for (const Timestamp* each : {&earlier, this}) {
    if (!each->reached()) each->event_->synchronize();
  }
  return earlier.event_->elapsedTime(*event_);
}

struct Trace::Events {
  enum Track : uint8_t { program = 1, collectives, gpu };
  using Microseconds = std::chrono::duration<double, std::micro>;

  struct SpanOnGpu {
    std::string name;
    std::shared_ptr<Timestamp> begin;
    Timestamp end;
  };

  Events(int rank, c10::Device device) : rank(rank), device(device) {
    const auto label = [&](const char* what, Track track, const std::string& name) {
      all.push_back(io::to_text(io::Json{{"ph", "M"},
                                         {"name", what},
                                         {"pid", rank + 1},
                                         {"tid", thread_of(track)},
                                         {"args", {{"name", name}}}}));
    };
    label("process_name", program, fmt::format("rank {}", rank));
    label("thread_name", program, "program");
    label("thread_name", collectives, "collectives");
    if (!device.is_cpu()) label("thread_name", gpu, "GPU");
  }

  int thread_of(Track track) const { return ((device.is_cpu() ? 2 : 3) * rank) + track; }

  void add(Track track, const std::string& name, Microseconds begin, Microseconds end) {
    const std::scoped_lock lock(mutex);
    all.push_back(io::to_text(io::Json{{"ph", "X"},
                                       {"name", name},
                                       {"pid", rank + 1},
                                       {"tid", thread_of(track)},
                                       {"ts", begin.count()},
                                       {"dur", (end - begin).count()}}));
  }

  void add(Track track, const std::string& name, Clock::time_point begin, Clock::time_point end) {
    add(track, name, begin - start, end - start);
  }

  /// Waits for the GPU, and adds the spans that it has run.
  void read_gpu() {
    std::unique_lock lock(mutex);
    const std::vector<SpanOnGpu> spans = std::exchange(unread, {});
    lock.unlock();
    const auto since_start = [&](const Timestamp& moment) {
      return Microseconds(1000 * moment.milliseconds_since(gpu_start));
    };
    for (const auto& [name, begin, end] : spans)
      add(gpu, name, since_start(*begin), since_start(end));
  }

  int rank;
  c10::Device device;
  Clock::time_point start = Clock::now();
  Timestamp gpu_start{device};
  std::mutex mutex;
  std::vector<std::string> all;
  std::vector<SpanOnGpu> unread;
};

Trace::Trace(ProcessGroup group, Site site) : group_(std::move(group)) {
  // Once the GPU is idle, its clock and the host's can start together.
  const c10::Device device = group_.device();
  if (!device.is_cpu()) detail::current_stream(device).synchronize();
  group_.barrier(site);
  events_ = std::make_shared<Events>(group_.rank(), device);
  group_.communicator().channel().observe(std::make_shared<detail::ControlChannel::Observer>(
      [events = events_](const std::string& call, auto arrived, auto met, auto ended) {
        events->add(Events::collectives, "waiting for the other ranks", arrived, met);
        events->add(Events::collectives, call, met, ended);
      }));
}

Trace::~Trace() { group_.communicator().channel().observe(nullptr); }

Scope Trace::span(std::string name) const {
  const auto on_gpu =
      events_->device.is_cpu() ? nullptr : std::make_shared<Timestamp>(events_->device);
  return detail::defer([events = events_, name = std::move(name), begin = Clock::now(), on_gpu] {
    events->add(Events::program, name, begin, Clock::now());
    // The exception may be the GPU's own, and recording an event would throw another.
    if (!on_gpu || std::uncaught_exceptions() > 0) return;
    const std::scoped_lock lock(events->mutex);
    events->unread.push_back({name, on_gpu, Timestamp(events->device)});
  });
}

void Trace::save(const std::filesystem::path& path, Site site) const {
  events_->read_gpu();
  std::unique_lock lock(events_->mutex);
  const std::string own = fmt::to_string(fmt::join(events_->all, ",\n"));
  lock.unlock();
  const auto all = group_.all_gather(own, site);
  group_.together(
      [&] {
        if (group_.rank() != 0) return;
        io::write_file(path, fmt::format("{{\"traceEvents\": [\n{}\n]}}\n", fmt::join(all, ",\n")));
      },
      site);
}

}  // namespace lockstep
