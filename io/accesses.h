#pragma once

#include <chrono>
#include <optional>

#include <lockstep/io/file.h>

namespace lockstep::io {

/// A read or write that `watch` has marked, and that has not returned yet.
struct OpenAccess {
  Access access;
  std::string path;
  std::chrono::steady_clock::time_point began;
};

/// Of any thread of this process.
std::optional<OpenAccess> oldest_open_access();

}  // namespace lockstep::io
