#pragma once

#include <cstdint>

namespace lockstep {

/// The line that a collective was called from, for reports. Leave it to its default.
struct Site {
  /// As a default argument, this gives the caller's file and line.
  static constexpr Site current(const char* file = __builtin_FILE(),
                                uint32_t line = __builtin_LINE()) {
    return {file, line};
  }

  /// The text must outlive the group.
  const char* file = "";
  /// It is 0 if the site is unknown.
  uint32_t line = 0;
};

}  // namespace lockstep
