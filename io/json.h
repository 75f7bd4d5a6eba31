#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace lockstep::io {

using Json = nlohmann::json;

/// Throws Json::exception, also for text that nests more than 32 deep.
inline Json parse_json(std::string_view text) {
  // The parser's own callback would do, but it makes a long object quadratic.
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') quoted = !quoted;
    if (quoted && letter == '\\') ++at;
    if (quoted) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > 32) {
      throw Json::other_error::create(0, "it nests more than 32 deep", nullptr);
    }
  }
  return Json::parse(text);
}

/// Bytes that are not UTF-8, as in some file names, become U+FFFD.
template <class AnyJson>
std::string to_text(const AnyJson& json, int indent = -1) {
  return json.dump(indent, ' ', false, AnyJson::error_handler_t::replace);
}

/// what(), without its error code and not at any length.
inline std::string describe(const Json::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(text.find("] ") + 2, 200));
}

}  // namespace lockstep::io
