#pragma once

#include <cstdint>

namespace lockstep::simulator {

/// While it lives, this thread's kernels and copies are counted and not run. An operator's real
/// host code runs that way: it makes its checks and allocates its results, and computes nothing.
class Rehearsal {
 public:
  Rehearsal() { of_this_thread() = this; }
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  ~Rehearsal() { of_this_thread() = nullptr; }

  /// Null outside a rehearsal.
  static Rehearsal* current() { return of_this_thread(); }

  int64_t launches = 0;
  bool called_cublas = false;
  /// The host code was stopped with an error where it could not go on without real results: it read
  /// from the GPU, or started a library that needs one.
  bool cut_short = false;

 private:
  static Rehearsal*& of_this_thread() {
    thread_local Rehearsal* rehearsal = nullptr;
    return rehearsal;
  }
};

}  // namespace lockstep::simulator
