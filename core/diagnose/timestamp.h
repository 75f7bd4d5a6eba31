#pragma once

#include <chrono>
#include <optional>

#include <c10/core/Event.h>

namespace lockstep::detail {

/// The moment at which a device finishes the work that it has been given so far. The host runs
/// ahead of a GPU, so there it is an event on the current stream, to be read later.
class Timestamp {
 public:
  explicit Timestamp(c10::Device device);

  bool reached() const { return !event_ || event_->query(); }
  /// Waits until both are reached.
  double milliseconds_since(const Timestamp& earlier) const;

 private:
  std::chrono::steady_clock::time_point on_host_ = std::chrono::steady_clock::now();
  std::optional<c10::Event> event_;
};

}  // namespace lockstep::detail
