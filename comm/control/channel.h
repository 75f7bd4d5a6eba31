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

  /// It is called on every rank at once, with the number of the first collective that will never
  /// take place because a rank has given up. `meet` is a barrier.
  using OnAbandon = std::function<void(uint64_t sequence, const std::function<void()>& meet)>;

  ControlChannel(Connections connections, Seconds timeout, OnAbandon on_abandon = {});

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

  /// Collective, blocking. Returns every rank's payload.
  Payloads gather(const Call& call, std::string_view payload = {});

  /// Collective, after an error, from wherever that has left each rank. Ranks that have had none
  /// get this one from their next collective, and then call this too. Returns the error that they
  /// got, or null on a rank whose own came first.
  std::exception_ptr give_up(const std::string& message, bool bad_input);
  /// Whether that has made any rank's collective throw.
  bool abandoned() const { return abandoned_; }

  /// Called after each collective, with the times at which this rank arrived, all ranks had
  /// arrived, and the transfer ended.
  using Observer = std::function<void(const std::string& call, Clock::time_point arrived,
                                      Clock::time_point met, Clock::time_point ended)>;
  /// For the collectives that are posted from now on. Null for none.
  void observe(std::shared_ptr<const Observer> observer) { observer_ = std::move(observer); }

  /// Replaces TCP with something faster. All ranks do so at the same point, with nothing queued.
  void use(std::unique_ptr<Exchange> exchange) { exchange_ = std::move(exchange); }

 private:
  void abandon(uint64_t sequence, std::string_view cause, bool gives_up);
  Payloads match(const Exchange::Round& round, uint64_t sequence, bool expects_one_site);

  Connections connections_;
  Alarm alarm_;
  Progress progress_;
  std::unique_ptr<Exchange> exchange_;
  StragglerDetector stragglers_;
  bool warned_of_sites_ = false;
  std::shared_ptr<const Observer> observer_;
  OnAbandon on_abandon_;
  std::atomic<bool> abandoned_ = false;
  /// Another rank's error, which has been thrown here.
  std::exception_ptr others_error_;
  // The watchdog outlives the queue, whose thread it may have to give up on.
  Watchdog watchdog_;
  TaskQueue queue_;
};

}  // namespace lockstep::detail
