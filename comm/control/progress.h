#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/call.h>
#include <lockstep/comm/control/socket.h>

namespace lockstep::detail {

/// What a rank answers when asked where it is.
struct Status {
  /// The number of its latest collective, from 1, and that collective's description.
  uint64_t sequence = 0;
  std::string call = "init_process_group";
  /// It is inside that collective now.
  bool waiting = false;
  /// It is in a declared slow section, or left one less than a timeout ago.
  bool excused = false;
  /// It has timed out itself, and is asking around.
  bool inquiring = false;
};

/// A rank's place in the sequence of collectives, shared between its threads and its watch.
class Progress {
 public:
  /// Brackets one collective. `enter` returns its number.
  uint64_t enter(std::string_view encoded_call) {
    const std::scoped_lock lock(mutex_);
    call_ = encoded_call;
    waiting_ = true;
    return ++sequence_;
  }
  void leave(std::vector<std::string> everybodys_calls) {
    const std::scoped_lock lock(mutex_);
    waiting_ = false;
    last_met_ = std::move(everybodys_calls);
  }

  void enter_slow_section() {
    const std::scoped_lock lock(mutex_);
    ++slow_sections_;
  }
  void leave_slow_section() {
    const std::scoped_lock lock(mutex_);
    --slow_sections_;
    slow_section_ended_ = Clock::now();
  }

  Status status(Seconds timeout) const {
    const std::scoped_lock lock(mutex_);
    Status status{.sequence = sequence_, .waiting = waiting_};
    if (sequence_ > 0) status.call = describe_encoded(call_);
    status.excused = slow_sections_ > 0 ||
                     (slow_section_ended_ && Clock::now() - *slow_section_ended_ < timeout);
    return status;
  }

  /// The last collective that a rank was seen to take part in.
  std::string last_seen(int rank) const {
    const std::scoped_lock lock(mutex_);
    return last_met_.empty() ? Status{}.call : describe_encoded(last_met_[rank]);
  }

 private:
  mutable std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::string call_;
  bool waiting_ = false;
  std::vector<std::string> last_met_;
  int slow_sections_ = 0;
  std::optional<Clock::time_point> slow_section_ended_;
};

}  // namespace lockstep::detail
