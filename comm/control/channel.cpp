#include "channel.h"

#include <lockstep/comm/control/tcp_exchange.h>
#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {

ControlChannel::ControlChannel(Connections connections, Seconds timeout, OnAbandon on_abandon)
    : connections_(std::move(connections)),
      exchange_(std::make_unique<TcpExchange>(connections_, alarm_)),
      stragglers_(connections_.rank, connections_.size),
      on_abandon_(std::move(on_abandon)),
      watchdog_(connections_, progress_, alarm_, timeout) {}

TaskQueue::Ticket ControlChannel::post(const Call& call, std::string_view payload,
                                       std::function<void(Payloads&)> action,
                                       std::function<void()> before) {
  alarm_.check();
  return queue_.push([this, message = encode(call, payload), one_site = call.expects_one_site,
                      gives_up = call.gives_up, action = std::move(action),
                      before = std::move(before), observer = observer_] {
    if (before) before();
    const uint64_t sequence = progress_.enter(message);
    const auto arrived = Clock::now();
    Exchange::Round round = exchange_->all_gather(message);
    if (const auto cause = some_give_up(round.messages)) {
      abandon(sequence, *cause, gives_up);
      round = exchange_->all_gather(message);
    }
    const auto met = Clock::now();

    if (const auto straggler = stragglers_.note(round.last_to_arrive, round.wait, met)) {
      print_lines(from_rank(rank(), *straggler));
    }

    Payloads payloads = match(round, sequence, one_site);
    try {
      action(payloads);
    } catch (const std::exception& error) {
      watchdog_.fail({.summary = describe_encoded(message) + " failed: " + error.what()}, true);
      alarm_.check();
    }
    if (observer) (*observer)(describe_encoded(message), arrived, met, Clock::now());
    progress_.leave(std::move(round.messages));
  });
}

void ControlChannel::abandon(uint64_t sequence, std::string_view cause, bool gives_up) {
  abandoned_ = true;
  if (on_abandon_) on_abandon_(sequence, [&] { exchange_->all_gather({}); });
  if (gives_up) return;
  std::string message;
  bool bad_input = false;
  wire::unpack(cause, message, bad_input);
  // The rank that has failed prints it.
  others_error_ = bad_input ? std::make_exception_ptr(Shared<std::invalid_argument>(message, false))
                            : std::make_exception_ptr(Shared<std::runtime_error>(message, false));
  progress_.withdraw();
  std::rethrow_exception(others_error_);
}

std::exception_ptr ControlChannel::give_up(const std::string& message, bool bad_input) {
  alarm_.check();
  queue_.drain();
  gather({.operation = "the meeting after an error", .gives_up = true},
         wire::pack(from_rank(rank(), message), bad_input));
  return std::exchange(others_error_, nullptr);
}

ControlChannel::Payloads ControlChannel::match(const Exchange::Round& round, uint64_t sequence,
                                               bool expects_one_site) {
  MatchedCalls matched = decode(round.messages);
  if (matched.mismatch) {
    // All ranks see the same mismatch. Rank 0 reports it, and none exits before it has.
    const std::string text =
        "the ranks disagree on collective #" + std::to_string(sequence) + ":\n" + *matched.mismatch;
    if (rank() == 0) print_lines(from_rank(0, text));
    exchange_->all_gather({});
    watchdog_.fail({.summary = from_rank(0, text)}, false);
    alarm_.check();
  }
  if (expects_one_site && !matched.one_site && rank() == 0 &&
      !std::exchange(warned_of_sites_, true)) {
    print_lines(from_rank(0,
                          "warning: one reduction was called from different lines. Check that "
                          "they mean the same quantity:\n" +
                              list_calls(round.messages)));
  }
  return std::move(matched.payloads);
}

ControlChannel::Payloads ControlChannel::gather(const Call& call, std::string_view payload) {
  // The result is shared, since the task stays queued if an earlier one fails.
  const auto result = std::make_shared<Payloads>();
  queue_.wait(post(call, payload, [result](Payloads& payloads) { *result = std::move(payloads); }));
  return std::move(*result);
}

}  // namespace lockstep::detail
