#pragma once

#include <filesystem>

#include <c10/core/Event.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/export.h>

namespace lockstep {
namespace detail {

/// The moment at which a device finishes the work that it has been given so far. The host runs
/// ahead of a GPU, so there it is an event on the current stream, to be read later.
class LOCKSTEP_API Timestamp {
 public:
  explicit Timestamp(c10::Device device);

  bool reached() const { return !event_ || event_->query(); }
  /// Waits until both are reached.
  double milliseconds_since(const Timestamp& earlier) const;

 private:
  std::chrono::steady_clock::time_point on_host_ = std::chrono::steady_clock::now();
  std::optional<c10::Event> event_;
};

}  // namespace detail

/// While it lives, records this rank's collectives and the spans that you mark, by the host's
/// clock. That shows when a GPU's work was issued, so a track of its own shows when each span ran
/// on the GPU.
class LOCKSTEP_API Trace {
 public:
  /// Collective. The ranks' clocks start together here.
  explicit Trace(ProcessGroup group, Site = Site::current());
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Lasts as long as the result.
  [[nodiscard]] Scope span(std::string name) const;

  /// Collective. Rank 0 writes all ranks' events as JSON that Perfetto and chrome://tracing open.
  void save(const std::filesystem::path& path, Site = Site::current()) const;

 private:
  struct LOCKSTEP_HIDDEN Events;

  ProcessGroup group_;
  std::shared_ptr<Events> events_;
};

}  // namespace lockstep
