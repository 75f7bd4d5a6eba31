#include "terminal.h"

#include <array>
#include <bit>
#include <cstdint>

#include <fmt/format.h>

namespace lockstep::io {
namespace {

struct Character {
  uint32_t code = 0;
  /// It is 0 if the bytes are not UTF-8.
  size_t bytes = 0;
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = (code << 6) | (next & 0x3f);
  }
  // A lenient terminal would read a longer spelling of ESC as ESC.
  constexpr std::array<uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLeast[bytes] || code > 0x10ffff || is_surrogate) return {};
  return {code, bytes};
}

bool is_obeyed(uint32_t code) {
  const bool is_control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
  // These are the separators of lines and paragraphs, and the embeddings, overrides and isolates.
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return (is_control && code != '\n' && code != '\t') || reorders;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (bytes > 0 && !is_obeyed(code)) {
      shown += text.substr(0, bytes);
    } else if (bytes > 1) {
      shown += fmt::format("\\u{:04x}", code);
    } else {
      shown += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(bytes > 0 ? bytes : 1);
  }
  return shown;
}

}  // namespace lockstep::io
