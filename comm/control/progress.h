#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/call.h>
#include <lockstep/comm/control/socket.h>

namespace lockstep::detail {

/// What a rank answers when asked where it is.
struct RankStatus {
  /// The number of its latest collective, from 1, and that collective's description.
  uint64_t sequence = 0;
  std::string call = "init_process_group";
  /// It is inside that collective now.
  bool waiting = false;
  /// It is in a declared slow section, or left one less than a timeout ago.
  bool in_slow_section = false;
  /// It has timed out itself, and is querying the other ranks.
  bool querying = false;
  /// It entered that collective less than half a timeout ago.
  bool just_arrived = false;
  /// The result of `users_line`.
  std::string line = {};
};

/// A rank's place in the sequence of collectives, shared between its threads and its watchdog.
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

  /// Ends a call that another rank's error has replaced, and gives its number back.
  void withdraw() {
    const std::scoped_lock lock(mutex_);
    waiting_ = false;
    --sequence_;
  }

  struct SlowSection {
    std::string description;
    Clock::time_point began = Clock::now();
    Clock::time_point reported = began;
  };
  using SlowSections = std::list<SlowSection>;

  SlowSections::iterator enter_slow_section(std::string description) {
    const std::scoped_lock lock(mutex_);
    return slow_sections_.insert(slow_sections_.end(), {std::move(description)});
  }
  void leave_slow_section(SlowSections::iterator section) {
    const std::scoped_lock lock(mutex_);
    slow_sections_.erase(section);
    slow_section_ended_ = Clock::now();
  }

  bool in_slow_section() const {
    const std::scoped_lock lock(mutex_);
    return !slow_sections_.empty();
  }
  /// The other ranks wait for this one as if it had just left a slow section.
  void excuse_delay() {
    const std::scoped_lock lock(mutex_);
    slow_section_ended_ = Clock::now();
  }

  /// A line for the log, once for each `timeout` that this rank has spent in its innermost slow
  /// section. A rank that only waits in a collective there leaves it to the ranks that are slow.
  std::optional<std::string> overdue_slow_section(Seconds timeout) {
    const std::scoped_lock lock(mutex_);
    const auto now = Clock::now();
    if (slow_sections_.empty() || waiting_) return {};
    SlowSection& section = slow_sections_.back();
    if (now - section.reported < timeout) return {};
    for (SlowSection& each : slow_sections_) each.reported = now;
    const auto spent = std::chrono::round<std::chrono::seconds>(now - section.began);
    return "still in a slow section after " + std::to_string(spent.count()) +
           " s: " + section.description + ".";
  }

  RankStatus status(Seconds timeout) const {
    const std::scoped_lock lock(mutex_);
    RankStatus status{.sequence = sequence_, .waiting = waiting_};
    if (sequence_ > 0) status.call = describe_encoded(call_);
    status.in_slow_section = !slow_sections_.empty() ||
                             (slow_section_ended_ && Clock::now() - *slow_section_ended_ < timeout);
    return status;
  }

  /// The last collective that a rank was seen to take part in.
  std::string last_seen(int rank) const {
    const std::scoped_lock lock(mutex_);
    return last_met_.empty() ? RankStatus{}.call : describe_encoded(last_met_[rank]);
  }

 private:
  mutable std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::string call_;
  bool waiting_ = false;
  std::vector<std::string> last_met_;
  SlowSections slow_sections_;
  std::optional<Clock::time_point> slow_section_ended_;
};

}  // namespace lockstep::detail
