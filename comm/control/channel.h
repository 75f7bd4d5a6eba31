#pragma once

#include <functional>
#include <memory>

#include <lockstep/comm/control/call.h>
#include <lockstep/comm/control/exchange.h>
#include <lockstep/comm/control/queue.h>
#include <lockstep/comm/control/stragglers.h>
#include <lockstep/comm/control/watch.h>

namespace lockstep::detail {

/// The host control channel. Every collective passes through it, in one order: the ranks first
/// compare their calls, and only if they match does any data move. It knows nothing of tensors.
class Channel {
 public:
  using Payloads = std::vector<std::string>;

  Channel(Links links, Seconds timeout);

  int rank() const { return links_.rank; }
  int size() const { return links_.size; }
  const Links& links() const { return links_; }
  const Alarm& alarm() const { return alarm_; }
  Progress& progress() { return progress_; }
  Watch& watch() { return watch_; }
  Queue& queue() { return queue_; }

  /// Queues a collective. `before` runs ahead of the exchange of calls. Once those have matched,
  /// `action` runs with every rank's payload.
  Queue::Ticket post(const Call& call, std::string_view payload,
                     std::function<void(Payloads&)> action, std::function<void()> before = {});

  /// Collective, blocking. Every rank's payload.
  Payloads gather(const Call& call, std::string_view payload = {});

  /// Is told, on the queue, when this rank came to each collective, when all had, and when it
  /// ended.
  using Observer = std::function<void(const std::string& call, Clock::time_point arrived,
                                      Clock::time_point met, Clock::time_point ended)>;
  /// For the collectives that are posted from now on. Null for none.
  void observe(std::shared_ptr<const Observer> observer) { observer_ = std::move(observer); }

  /// Replaces TCP with something faster. All ranks do so at the same point, with nothing queued.
  void use(std::unique_ptr<Exchange> exchange) { exchange_ = std::move(exchange); }

 private:
  Payloads match(const Exchange::Round& round, uint64_t sequence, bool expects_one_site);

  Links links_;
  Alarm alarm_;
  Progress progress_;
  std::unique_ptr<Exchange> exchange_;
  Stragglers stragglers_;
  bool warned_of_sites_ = false;
  std::shared_ptr<const Observer> observer_;
  // The watch outlives the queue, whose thread it may have to give up on.
  Watch watch_;
  Queue queue_;
};

}  // namespace lockstep::detail
