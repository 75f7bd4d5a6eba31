#include "channel.h"

#include <lockstep/comm/control/star.h>

namespace lockstep::detail {

Channel::Channel(Links links, Seconds timeout)
    : links_(std::move(links)),
      exchange_(std::make_unique<Star>(links_, alarm_)),
      stragglers_(links_.rank, links_.size),
      watch_(links_, progress_, alarm_, timeout) {}

Queue::Ticket Channel::post(const Call& call, std::string_view payload,
                            std::function<void(Payloads&)> action, std::function<void()> before) {
  alarm_.check();
  return queue_.push([this, message = encode(call, payload), one_site = call.expects_one_site,
                      action = std::move(action), before = std::move(before),
                      observer = observer_] {
    if (before) before();
    const uint64_t sequence = progress_.enter(message);
    const auto arrived = Clock::now();
    Exchange::Round round = exchange_->all_gather(message);
    const auto met = Clock::now();

    if (const auto straggler = stragglers_.note(round.last_to_arrive, met - arrived, met)) {
      print_lines(from_rank(rank(), *straggler));
    }

    Payloads payloads = match(round, sequence, one_site);
    try {
      action(payloads);
    } catch (const std::exception& error) {
      watch_.fail({.summary = describe_encoded(message) + " failed: " + error.what()}, true);
      alarm_.check();
    }
    if (observer) (*observer)(describe_encoded(message), arrived, met, Clock::now());
    progress_.leave(std::move(round.messages));
  });
}

Channel::Payloads Channel::match(const Exchange::Round& round, uint64_t sequence,
                                 bool expects_one_site) {
  Meeting meeting = decode(round.messages);
  if (meeting.mismatch) {
    // All ranks see the same mismatch. Rank 0 reports it, and none exits before it has.
    const std::string text =
        "the ranks disagree on collective #" + std::to_string(sequence) + ":\n" + *meeting.mismatch;
    if (rank() == 0) print_lines(from_rank(0, text));
    exchange_->all_gather({});
    watch_.fail({.summary = from_rank(0, text)}, false);
    alarm_.check();
  }
  if (expects_one_site && !meeting.one_site && rank() == 0 &&
      !std::exchange(warned_of_sites_, true)) {
    print_lines(from_rank(0,
                          "warning: one reduction was called from different lines. Check that "
                          "they mean the same quantity:\n" +
                              list_calls(round.messages)));
  }
  return std::move(meeting.payloads);
}

Channel::Payloads Channel::gather(const Call& call, std::string_view payload) {
  // Shared, since the task stays queued if an earlier one fails.
  const auto result = std::make_shared<Payloads>();
  queue_.wait(post(call, payload, [result](Payloads& payloads) { *result = std::move(payloads); }));
  return std::move(*result);
}

}  // namespace lockstep::detail
