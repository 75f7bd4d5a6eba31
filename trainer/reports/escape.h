#pragma once

#include <string>

#include <fmt/format.h>

namespace lockstep::trainer {

/// Text that stays text in HTML, also inside an attribute.
inline std::string escape(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

}  // namespace lockstep::trainer
