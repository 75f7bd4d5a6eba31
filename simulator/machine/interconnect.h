#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <string>

namespace lockstep::simulator {

/// Moves bytes between the ranks of one host, through shared memory. As with NCCL, a rank waits
/// for the others for ever, unless it is aborted.
class Interconnect {
 public:
  /// Every rank's bytes from `offset` on, in rank order.
  using Consumer = std::function<void(size_t offset, size_t bytes, std::span<char* const> ranks)>;

  /// A name for the ranks to meet under. It is valid while this process lives.
  static std::string create();

  /// Throws std::system_error.
  Interconnect(const std::string& name, int rank, int size);
  Interconnect(const Interconnect&) = delete;
  Interconnect& operator=(const Interconnect&) = delete;
  ~Interconnect();

  /// Collective. Whether all ranks gave the same text. False after an abort too.
  bool agree(const std::string& text);
  /// Collective. Shows every rank's bytes to `consume`, a piece at a time.
  void share(const void* data, size_t bytes, const Consumer& consume);

  /// Blocks until `abort`, or for that many seconds.
  void wait_for_abort(double seconds) const;
  void abort() { aborted_ = true; }

 private:
  struct Slot;

  bool barrier();

  int rank_;
  std::span<Slot> slots_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace lockstep::simulator
