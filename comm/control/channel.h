#pragma once

#include <functional>
#include <memory>

#include <lockstep/comm/control/call.h>
#include <lockstep/comm/control/exchange.h>
#include <lockstep/comm/control/stragglers.h>
#include <lockstep/comm/control/task_queue.h>
#include <lockstep/comm/control/watchdog.h>

namespace lockstep::detail {

/// The host control channel. Every collective passes through it, in one order: the ranks first
/// compare their calls, and only if they match does any data move. It knows nothing of tensors.
class ControlChannel {
 public:
  using Payloads = std::vector<std::string>;

  ControlChannel(Connections connections, Seconds timeout);

  int rank() const { return connections_.rank; }
  int size() const { return connections_.size; }
  const Connections& connections() const { return connections_; }
  const Alarm& alarm() const { return alarm_; }
  Progress& progress() { return progress_; }
  Watchdog& watchdog() { return watchdog_; }
  TaskQueue& queue() { return queue_; }

  /// Queues a collective. `before` runs ahead of the exchange of calls. Once those have matched,
  /// `action` runs with every rank's payload.
  TaskQueue::Ticket post(const Call& call, std::string_view payload,
                         std::function<void(Payloads&)> action, std::function<void()> before = {});

  /// Collective, blocking. Returns every rank's payload, or none if the call was withdrawn.
  Payloads gather(const Call& call, std::string_view payload = {});

  /// Called after each collective, with the times at which this rank arrived, all ranks had
  /// arrived, and the transfer ended.
  using Observer = std::function<void(const std::string& call, Clock::time_point arrived,
                                      Clock::time_point met, Clock::time_point ended)>;
  /// For the collectives that are posted from now on. Null for none.
  void observe(std::shared_ptr<const Observer> observer) { observer_ = std::move(observer); }

  /// Replaces TCP with something faster. All ranks do so at the same point, with nothing queued.
  void use(std::unique_ptr<Exchange> exchange) { exchange_ = std::move(exchange); }

 private:
  Payloads match(const Exchange::Round& round, uint64_t sequence, bool expects_one_site);

  Connections connections_;
  Alarm alarm_;
  Progress progress_;
  std::unique_ptr<Exchange> exchange_;
  StragglerDetector stragglers_;
  bool warned_of_sites_ = false;
  std::shared_ptr<const Observer> observer_;
  // The watchdog outlives the queue, whose thread it may have to give up on.
  Watchdog watchdog_;
  TaskQueue queue_;
};

}  // namespace lockstep::detail
