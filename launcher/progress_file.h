#pragma once

#include <unistd.h>

#include <cstdlib>

namespace lockstep::launcher {

/// lockstep-run names an empty file in this variable. It counts restarts anew once that has grown.
inline constexpr const char* kProgressFile = "LOCKSTEP_PROGRESS_FILE";

/// Tells lockstep-run, if it started this job from this host, that a checkpoint was saved.
inline void note_progress() {
  const char* const path = std::getenv(kProgressFile);
  [[maybe_unused]] const bool told = path != nullptr && truncate(path, 1) == 0;
}

}  // namespace lockstep::launcher
