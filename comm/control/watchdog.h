#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include <lockstep/comm/control/alarm.h>
#include <lockstep/comm/control/connections.h>
#include <lockstep/comm/control/file_stalls.h>
#include <lockstep/comm/control/stall.h>

namespace lockstep::detail {

/// The thread that turns every hang into a report. It notices a rank that has died, times the
/// collective that this rank waits in, and answers the other ranks' questions meanwhile.
///
/// Once the alarm is raised the process has a few seconds to destroy its watchdog. After that it is
/// taken to be stuck where no exception can reach it, and the watchdog ends it. The device is
/// aborted within the same deadline.
class Watchdog {
 public:
  /// What the watchdog needs from a backend whose work goes on after the host has moved on.
  struct Device {
    /// The oldest collective that the device has not finished, if any. It must not block.
    std::function<std::optional<RankStatus>()> unfinished;
    /// Releases whoever waits for the device.
    std::function<void()> abort;
  };

  Watchdog(const Connections& connections, Progress& progress, Alarm& alarm, Seconds timeout);
  ~Watchdog();

  void set_timeout(Seconds timeout) { timeout_s_ = timeout.count(); }
  void set_device(Device device);

  /// Raises the alarm on every rank. Unless it was raised before, prints the report if `print`.
  void fail(const FailureReport& report, bool print);
  /// After the alarm: returns once the device has been aborted, unless the deadline comes first.
  void wait_for_abort() const;

  /// For a job that is over. Nothing is timed or reported afterwards.
  void stop();

 private:
  enum class Datagram : uint8_t { question, answer, alarm, stop_signal };

  void run();
  void listen(Seconds duration);
  void handle_datagram(const std::string& datagram);
  void send(int rank, Datagram kind, const std::string& body) const;
  RankStatus own_status() const;
  std::vector<PeerStatus> query_peers(Seconds patience, int known_dead = -1);
  void check_files();
  void report_death(int rank);
  void report_stall();
  void enforce_exit();

  const Connections& connections_;
  Progress& progress_;
  Alarm& alarm_;
  std::atomic<double> timeout_s_;
  mutable std::mutex device_mutex_;
  Device device_;

  // These belong to the thread.
  std::optional<int> gone_;
  /// This rank's latest collective, and since when it has been waiting there.
  uint64_t sequence_ = 0;
  Clock::time_point arrived_;
  std::vector<PeerStatus> peers_;  // empty except during `query_peers`
  Clock::time_point defer_until_;
  FileStalls file_stalls_;
  /// When this rank last told the others of its signal.
  Clock::time_point told_of_signal_;

  std::atomic<bool> aborted_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep::detail
