#include "file_stalls.h"

#include <cmath>

#include <lockstep/io/accesses.h>

namespace lockstep::detail {
namespace {

// After a signal, a read of data is given up on this soon. A write may be the very save that the
// signal asked for, so it gets the whole timeout.
constexpr Seconds kPatienceWithReads{10};

}  // namespace

std::optional<FileStalls::Report> FileStalls::check(Progress& progress, Seconds timeout,
                                                    bool stops) {
  const auto oldest = io::oldest_open_access();
  if (!oldest) return {};
  const auto now = Clock::now();
  const Seconds age = now - oldest->began;
  const bool reads = oldest->access == io::Access::read;
  if (age > timeout / 2) progress.excuse_delay();

  const std::string line = (reads ? "reading " : "writing ") + oldest->path + " has stalled for " +
                           std::to_string(std::llround(age.count())) + " s";
  const bool hurries = reads && !progress.in_slow_section();
  if (stops && age > (hurries ? std::min(timeout, kPatienceWithReads) : timeout)) {
    return Report{line +
                      ", so the signal ends the job here. It will resume from its newest "
                      "checkpoint. Check that disk or its network.",
                  true};
  }
  if (now - std::max(oldest->began, reported_) < timeout) return {};
  reported_ = now;
  return Report{line + ". Check that disk or its network. A signal ends the job."};
}

}  // namespace lockstep::detail
