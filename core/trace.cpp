#include "trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/communicator.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep {

using detail::Clock;

struct Trace::Events {
  enum Track : uint8_t { program = 1, collectives };

  explicit Events(int rank) : rank(rank) {
    const auto label = [&](const char* what, Track track, const std::string& name) {
      all.push_back(io::to_text(io::Json{{"ph", "M"},
                                         {"name", what},
                                         {"pid", rank + 1},
                                         {"tid", (2 * rank) + track},
                                         {"args", {{"name", name}}}}));
    };
    label("process_name", program, fmt::format("rank {}", rank));
    label("thread_name", program, "program");
    label("thread_name", collectives, "collectives");
  }

  void add(Track track, const std::string& name, Clock::time_point begin, Clock::time_point end) {
    using Microseconds = std::chrono::duration<double, std::micro>;
    const std::scoped_lock lock(mutex);
    all.push_back(io::to_text(io::Json{{"ph", "X"},
                                       {"name", name},
                                       {"pid", rank + 1},
                                       {"tid", (2 * rank) + track},
                                       {"ts", Microseconds(begin - start).count()},
                                       {"dur", Microseconds(end - begin).count()}}));
  }

  int rank;
  Clock::time_point start = Clock::now();
  std::mutex mutex;
  std::vector<std::string> all;
};

Trace::Trace(ProcessGroup group, Site site) : group_(std::move(group)) {
  group_.barrier(site);
  events_ = std::make_shared<Events>(group_.rank());
  group_.communicator().channel().observe(std::make_shared<detail::Channel::Observer>(
      [events = events_](const std::string& call, auto arrived, auto met, auto ended) {
        events->add(Events::collectives, "waiting for the other ranks", arrived, met);
        events->add(Events::collectives, call, met, ended);
      }));
}

Trace::~Trace() { group_.communicator().channel().observe(nullptr); }

Scope Trace::span(std::string name) const {
  return {nullptr, [events = events_, name = std::move(name), begin = Clock::now()](void*) {
            events->add(Events::program, name, begin, Clock::now());
          }};
}

void Trace::save(const std::filesystem::path& path, Site site) const {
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
