#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/diagnose/timestamp.h>
#include <lockstep/core/trace.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep {

using detail::Clock;

struct Trace::Events {
  enum Track : uint8_t { program = 1, collectives, gpu };
  using Microseconds = std::chrono::duration<double, std::micro>;

  struct SpanOnGpu {
    std::string name;
    std::shared_ptr<detail::Timestamp> begin;
    detail::Timestamp end;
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
    const auto since_start = [&](const detail::Timestamp& moment) {
      return Microseconds(1000 * moment.milliseconds_since(gpu_start));
    };
    for (const auto& [name, begin, end] : spans)
      add(gpu, name, since_start(*begin), since_start(end));
  }

  int rank;
  c10::Device device;
  Clock::time_point start = Clock::now();
  detail::Timestamp gpu_start{device};
  std::mutex mutex;
  std::vector<std::string> all;
  std::vector<SpanOnGpu> unread;
};

Trace::Trace(ProcessGroup group, Site site) : group_(std::move(group)) {
  // Once the GPU is idle, its clock and the host's can start together.
  const c10::Device device = group_.device();
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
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
      events_->device.is_cpu() ? nullptr : std::make_shared<detail::Timestamp>(events_->device);
  return {nullptr, [events = events_, name = std::move(name), begin = Clock::now(), on_gpu](void*) {
            events->add(Events::program, name, begin, Clock::now());
            // The exception may be the GPU's own, and recording an event would throw another.
            if (!on_gpu || std::uncaught_exceptions() > 0) return;
            const std::scoped_lock lock(events->mutex);
            events->unread.push_back({name, on_gpu, detail::Timestamp(events->device)});
          }};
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
