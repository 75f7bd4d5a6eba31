#include "watch.h"

#include <poll.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {
namespace {

using std::chrono::milliseconds;

constexpr Seconds kTick{0.1};
constexpr Seconds kTimeToAnswer{1.5};
constexpr Seconds kTimeToExit{5};
constexpr size_t kLongestReason = 8000;

}  // namespace

Watch::Watch(const Links& links, Progress& progress, Alarm& alarm, Seconds timeout)
    : links_(links),
      progress_(progress),
      alarm_(alarm),
      timeout_s_(timeout.count()),
      thread_([this] { run(); }) {}

Watch::~Watch() { stop(); }

void Watch::stop() {
  if (stopping_.exchange(true)) return;
  links_.mailbox.send_to({.port = links_.mailbox.local_address().port}, {});  // wakes the thread
  thread_.join();
}

void Watch::set_device(Device device) {
  const std::scoped_lock lock(device_mutex_);
  device_ = std::move(device);
}

void Watch::fail(const Report& report, bool print) {
  static std::mutex one_report;
  const std::scoped_lock lock(one_report);
  if (alarm_.raised()) return;
  // Print first: the first rank to exit makes the launcher kill the rest.
  const std::string summary = from_rank(links_.rank, report.summary);
  if (print) print_lines(summary + "\n" + report.details);
  // Datagrams may be lost. Then the others learn of it from our closed stream, without the reason.
  for (int rank = 0; rank < links_.size; ++rank) {
    if (rank == links_.rank) continue;
    send(rank, Mail::alarm, wire::pack(summary.substr(0, kLongestReason), report.bad_input));
  }
  alarm_.raise(summary, report.bad_input);
}

void Watch::wait_for_abort() const {
  // The handler of an uncaught exception closes the groups, on whichever thread that was thrown.
  if (std::this_thread::get_id() != thread_.get_id()) aborted_.wait(false);
}

void Watch::run() {
  uint64_t sequence = 0;
  Seconds waited{0};
  while (!stopping_ && !alarm_.raised()) {
    const auto before = Clock::now();
    listen(kTick);
    if (gone_) report_death(*gone_);

    const Status status = own_status();
    // Time during which the whole job was suspended is nobody's fault.
    waited += std::min<Seconds>(Clock::now() - before, 5 * kTick);
    if (!status.waiting || status.sequence != sequence) waited = {};
    sequence = status.sequence;
    if (waited.count() > timeout_s_ && Clock::now() > defer_until_) {
      report_stall();
      waited = {};
    }
  }
  enforce_exit();
}

void Watch::listen(Seconds duration) {
  std::vector<pollfd> entries{{.fd = links_.mailbox.fd(), .events = POLLIN, .revents = 0}};
  if (!gone_) {
    for (const auto& [rank, stream] : links_.streams) {
      entries.push_back({.fd = stream.fd(), .events = POLLRDHUP, .revents = 0});
    }
  }
  if (poll(entries.data(), entries.size(), static_cast<int>(duration.count() * 1000)) <= 0) return;
  while (const auto mail = links_.mailbox.receive_datagram()) read_mail(*mail);
  if (gone_) return;
  auto entry = entries.begin();
  for (const auto& [rank, stream] : links_.streams) {
    if ((++entry)->revents != 0 && !gone_) gone_ = rank;
  }
}

void Watch::send(int rank, Mail kind, const std::string& body) const {
  links_.mailbox.send_to(links_.mailboxes[rank], wire::pack(links_.token, links_.rank, kind, body));
}

void Watch::read_mail(const std::string& mail) {
  if (!mail.starts_with(wire::pack(links_.token))) return;
  uint64_t token = 0;
  int sender = 0;
  Mail kind{};
  std::string body;
  wire::unpack(mail, token, sender, kind, body);

  if (kind == Mail::alarm) {
    Report report;
    wire::unpack(body, report.summary, report.bad_input);
    alarm_.raise(report.summary, report.bad_input);
  } else if (kind == Mail::question) {
    // The job gets one report: we leave it to whoever asked first.
    if (inquiry_.empty()) defer_until_ = Clock::now() + milliseconds(2500);
    const Status own = own_status();
    send(sender, Mail::answer,
         wire::pack(own.sequence, own.call, own.waiting, own.excused, own.inquiring));
  } else if (!inquiry_.empty()) {
    Status& status = inquiry_[sender].status.emplace();
    wire::unpack(body, status.sequence, status.call, status.waiting, status.excused,
                 status.inquiring);
  }
}

Status Watch::own_status() const {
  Status status = progress_.status(Seconds(timeout_s_));
  status.inquiring = !inquiry_.empty();
  const std::scoped_lock lock(device_mutex_);
  const auto unfinished = device_.unfinished ? device_.unfinished() : std::nullopt;
  // The host may be several collectives ahead of the one at which the device is stuck.
  if (unfinished && (!status.waiting || unfinished->sequence < status.sequence)) {
    status.sequence = unfinished->sequence;
    status.call = unfinished->call;
    status.waiting = true;
  }
  return status;
}

std::vector<Sighting> Watch::ask_around(Seconds patience, int known_dead) {
  inquiry_.resize(links_.size);
  const auto deadline = Clock::now() + patience;
  auto next_round = Clock::now();
  while (Clock::now() < deadline && !stopping_ && !alarm_.raised()) {
    std::vector<int> silent;
    for (int rank = 0; rank < links_.size; ++rank) {
      if (!inquiry_[rank].status && rank != links_.rank && rank != known_dead) {
        silent.push_back(rank);
      }
    }
    if (silent.empty()) break;
    if (Clock::now() >= next_round) {
      for (const int rank : silent) send(rank, Mail::question, {});
      next_round = Clock::now() + milliseconds(200);
    }
    listen(Seconds{0.02});
  }
  inquiry_[links_.rank].status = own_status();
  for (int rank = 0; rank < links_.size; ++rank) {
    inquiry_[rank].last_seen = progress_.last_seen(rank);
  }
  return std::exchange(inquiry_, {});
}

void Watch::report_death(int rank) {
  const auto linger = [&](milliseconds duration) {
    const auto deadline = Clock::now() + duration;
    while (!stopping_ && !alarm_.raised() && Clock::now() < deadline) listen(kTick);
  };
  // When the last collective is over, the ranks close their streams in no particular order.
  if (own_status().call == kGoodbye) linger(milliseconds(3000));
  // Everybody sees rank 0 go. Rank 1 speaks for them.
  if (links_.rank > 1) linger(milliseconds(1000));
  // Briefly, since the launcher is about to kill the survivors.
  const auto ranks = ask_around(Seconds{0.1}, rank);
  if (stopping_) return;
  fail({.summary = "rank " + std::to_string(rank) + " has died.",
        .details = whereabouts(ranks) +
                   "Look above for its own message. If there is none it was killed, most often for "
                   "lack of memory (see dmesg)."},
       true);
}

void Watch::report_stall() {
  const uint64_t sequence = own_status().sequence;
  const auto ranks = ask_around(kTimeToAnswer);
  const Status own = own_status();
  if (stopping_ || gone_ || !own.waiting || own.sequence != sequence) return;
  // Of the ranks that timed out at the same moment, the lowest reports.
  const auto is_inquiring = [](const Sighting& rank) {
    return rank.status && rank.status->inquiring;
  };
  if (std::any_of(ranks.begin(), ranks.begin() + links_.rank, is_inquiring)) return;
  if (const auto report = explain_stall(links_.rank, ranks, Seconds(timeout_s_))) {
    fail(*report, true);
  }
}

void Watch::enforce_exit() {
  if (!alarm_.raised()) return;
  // Aborting a device can itself hang, so it must not hold up the deadline.
  const std::jthread aborter([this] {
    try {
      const std::scoped_lock lock(device_mutex_);
      if (device_.abort) device_.abort();
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      print_lines(from_rank(
          links_.rank, "NCCL's abort failed: " + std::string(text.substr(0, text.find('\n')))));
    }
    aborted_ = true;
    aborted_.notify_all();
  });
  const auto deadline = Clock::now() + kTimeToExit;
  while (!stopping_ || !aborted_) {
    if (Clock::now() > deadline) {
      if (!aborted_)
        print_lines(from_rank(links_.rank, "NCCL's abort hangs, so this rank just ends."));
      std::fflush(stdout);
      std::_Exit(alarm_.status());
    }
    std::this_thread::sleep_for(milliseconds(10));
  }
}

}  // namespace lockstep::detail
