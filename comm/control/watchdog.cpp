#include "watchdog.h"

#include <poll.h>

#include <algorithm>

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {
namespace {

using std::chrono::milliseconds;

constexpr Seconds kTick{0.1};
constexpr Seconds kTimeToAnswer{1.5};
constexpr Seconds kTimeToExit{5};
constexpr size_t kLongestReason = 8000;

}  // namespace

Watchdog::Watchdog(const Connections& connections, Progress& progress, Alarm& alarm,
                   Seconds timeout)
    : connections_(connections),
      progress_(progress),
      alarm_(alarm),
      timeout_s_(timeout.count()),
      thread_([this] { run(); }) {}

Watchdog::~Watchdog() { stop(); }

void Watchdog::stop() {
  if (stopping_.exchange(true)) return;
  connections_.udp.send_to(connections_.udp.local_address(), {});  // wakes the thread
  thread_.join();
}

void Watchdog::set_device(Device device) {
  const std::scoped_lock lock(device_mutex_);
  device_ = std::move(device);
}

void Watchdog::fail(const FailureReport& report, bool print) {
  static std::mutex one_report;
  const std::scoped_lock lock(one_report);
  if (alarm_.raised()) return;
  // Print first: the first rank to exit makes the launcher kill the rest.
  const std::string summary = from_rank(connections_.rank, report.summary);
  if (print) print_lines(summary + "\n" + report.details);
  // Datagrams may be lost. Then the others learn of it from our closed stream, without the reason.
  for (int rank = 0; rank < connections_.size; ++rank) {
    if (rank == connections_.rank) continue;
    send(rank, Datagram::alarm, wire::pack(summary.substr(0, kLongestReason), report.bad_input));
  }
  alarm_.raise(summary, report.bad_input);
}

void Watchdog::wait_for_abort() const {
  // The handler of an uncaught exception closes the groups, on whichever thread that was thrown.
  if (std::this_thread::get_id() != thread_.get_id()) aborted_.wait(false);
}

void Watchdog::run() {
  Seconds waited{0};
  while (!stopping_ && !alarm_.raised()) {
    const auto before = Clock::now();
    listen(kTick);
    if (gone_) report_death(*gone_);

    if (const auto line = progress_.overdue_slow_section(Seconds(timeout_s_))) {
      print_lines(from_rank(connections_.rank, *line));
    }

    check_files();

    const RankStatus status = own_status();
    // Each tick is capped, so that time spent suspended does not count towards the timeout.
    waited += std::min<Seconds>(Clock::now() - before, 5 * kTick);
    if (!status.waiting || status.sequence != sequence_) {
      waited = {};
      sequence_ = status.sequence;
      arrived_ = Clock::now();
    }
    if (waited.count() > timeout_s_ && Clock::now() > defer_until_) {
      report_stall();
      waited = {};
    }
  }
  enforce_exit();
}

void Watchdog::check_files() {
  const auto now = Clock::now();
  // The rank that got the signal need not be the one whose disk has stalled.
  if (stop_signalled && now - told_of_signal_ > Seconds{1}) {
    told_of_signal_ = now;
    for (int rank = 0; rank < connections_.size; ++rank) {
      if (rank != connections_.rank) send(rank, Datagram::stop_signal, {});
    }
  }
  const auto stall = file_stalls_.check(progress_, Seconds(timeout_s_), asked_to_stop());
  if (!stall) return;
  stall->fatal ? fail({.summary = stall->line}, true)
               : print_lines(from_rank(connections_.rank, stall->line));
}

void Watchdog::listen(Seconds duration) {
  std::vector<pollfd> entries{{.fd = connections_.udp.fd(), .events = POLLIN, .revents = 0}};
  if (!gone_) {
    for (const auto& [rank, stream] : connections_.streams) {
      entries.push_back({.fd = stream.fd(), .events = POLLRDHUP, .revents = 0});
    }
  }
  if (poll(entries.data(), entries.size(), static_cast<int>(duration.count() * 1000)) <= 0) return;
  while (const auto datagram = connections_.udp.receive_datagram()) handle_datagram(*datagram);
  if (gone_) return;
  auto entry = entries.begin();
  for (const auto& [rank, stream] : connections_.streams) {
    if ((++entry)->revents != 0 && !gone_) gone_ = rank;
  }
}

void Watchdog::send(int rank, Datagram kind, const std::string& body) const {
  connections_.udp.send_to(connections_.udp_addresses[rank],
                           wire::pack(connections_.token, connections_.rank, kind, body));
}

void Watchdog::handle_datagram(const std::string& datagram) {
  if (!datagram.starts_with(wire::pack(connections_.token))) return;
  uint64_t token = 0;
  int sender = 0;
  Datagram kind{};
  std::string body;
  wire::unpack(datagram, token, sender, kind, body);

  if (kind == Datagram::alarm) {
    FailureReport report;
    wire::unpack(body, report.summary, report.bad_input);
    alarm_.raise(report.summary, report.bad_input);
  } else if (kind == Datagram::stop_signal) {
    stop_heard_at = Clock::now();
  } else if (kind == Datagram::question) {
    // The job gets only one report, so this rank leaves it to the one that asked first.
    if (peers_.empty()) defer_until_ = Clock::now() + milliseconds(2500);
    const RankStatus own = own_status();
    const bool just_arrived = own.waiting && (own.sequence != sequence_ ||
                                              Clock::now() - arrived_ < Seconds(timeout_s_) / 2);
    send(sender, Datagram::answer,
         wire::pack(own.sequence, own.call, own.waiting, own.in_slow_section, own.querying,
                    just_arrived, users_line()));
  } else if (!peers_.empty()) {
    RankStatus& status = peers_[sender].status.emplace();
    wire::unpack(body, status.sequence, status.call, status.waiting, status.in_slow_section,
                 status.querying, status.just_arrived, status.line);
  }
}

RankStatus Watchdog::own_status() const {
  RankStatus status = progress_.status(Seconds(timeout_s_));
  status.querying = !peers_.empty();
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

std::vector<PeerStatus> Watchdog::query_peers(Seconds patience, int known_dead) {
  peers_.resize(connections_.size);
  const auto deadline = Clock::now() + patience;
  auto next_round = Clock::now();
  while (Clock::now() < deadline && !stopping_ && !alarm_.raised()) {
    std::vector<int> silent;
    for (int rank = 0; rank < connections_.size; ++rank) {
      if (!peers_[rank].status && rank != connections_.rank && rank != known_dead) {
        silent.push_back(rank);
      }
    }
    if (silent.empty()) break;
    if (Clock::now() >= next_round) {
      for (const int rank : silent) send(rank, Datagram::question, {});
      next_round = Clock::now() + milliseconds(200);
    }
    listen(Seconds{0.02});
  }
  peers_[connections_.rank].status.emplace(own_status()).line = users_line();
  for (int rank = 0; rank < connections_.size; ++rank) {
    peers_[rank].last_seen = progress_.last_seen(rank);
  }
  return std::exchange(peers_, {});
}

void Watchdog::report_death(int rank) {
  const auto linger = [&](milliseconds duration) {
    const auto deadline = Clock::now() + duration;
    while (!stopping_ && !alarm_.raised() && Clock::now() < deadline) listen(kTick);
  };
  // When the last collective is over, the ranks close their streams in no particular order. So
  // do ranks that have nothing to save when a signal comes.
  if (own_status().call == kGoodbye || asked_to_stop()) linger(milliseconds(3000));
  // Every rank sees it when rank 0 dies. The others wait so that only rank 1 reports it.
  if (connections_.rank > 1) linger(milliseconds(1000));
  // The query is brief, since the launcher is about to kill the survivors.
  const auto ranks = query_peers(Seconds{0.1}, rank);
  if (stopping_) return;
  fail({.summary = "rank " + std::to_string(rank) + " has died.",
        .details = describe_positions(ranks) +
                   "Look above for its own message. If there is none it was killed, most often for "
                   "lack of memory (see dmesg)."},
       true);
}

void Watchdog::report_stall() {
  const uint64_t sequence = own_status().sequence;
  const auto ranks = query_peers(kTimeToAnswer);
  const RankStatus own = own_status();
  if (stopping_ || gone_ || !own.waiting || own.sequence != sequence) return;
  // Of the ranks that timed out at the same moment, the lowest reports.
  const auto is_querying = [](const PeerStatus& rank) {
    return rank.status && rank.status->querying;
  };
  if (std::any_of(ranks.begin(), ranks.begin() + connections_.rank, is_querying)) return;
  const Stall stall = explain_stall(connections_.rank, ranks, Seconds(timeout_s_));
  if (stall.fatal) return fail(stall.report, true);
  print_lines(from_rank(connections_.rank, stall.report.summary));
}

void Watchdog::enforce_exit() {
  if (!alarm_.raised()) return;
  // Aborting a device can itself hang, so it must not hold up the deadline.
  const std::jthread aborter([this] {
    try {
      const std::scoped_lock lock(device_mutex_);
      if (device_.abort) device_.abort();
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      print_lines(from_rank(connections_.rank, "NCCL's abort failed: " +
                                                   std::string(text.substr(0, text.find('\n')))));
    }
    aborted_ = true;
    aborted_.notify_all();
  });
  const auto deadline = Clock::now() + kTimeToExit;
  while (!stopping_ || !aborted_) {
    if (Clock::now() > deadline) {
      if (!aborted_)
        print_lines(from_rank(connections_.rank, "NCCL's abort hangs, so this rank just ends."));
      force_exit(alarm_.status());
      return;
    }
    std::this_thread::sleep_for(milliseconds(10));
  }
}

}  // namespace lockstep::detail
