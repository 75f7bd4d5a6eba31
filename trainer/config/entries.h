#pragma once

#include <set>
#include <string>
#include <vector>

namespace lockstep::trainer {

inline constexpr const char* kCommandLine = "the command line";

/// One key of a YAML document with its value, still as text.
struct Entry {
  enum class Kind { empty, scalar, list };

  std::string key;  // dotted
  /// "FILE:LINE", and the same for the outermost key that it stands under.
  std::string where = {};
  std::string section_where = {};
  Kind kind = Kind::empty;
  std::vector<std::string> values = {};
  /// It lies under a top-level key that is there to be referred to, with an anchor.
  bool in_template = false;
};

/// Flattens a document, resolving anchors and merges. Throws std::invalid_argument for bad syntax,
/// for a key that is there twice, and for curly quotes and no-break spaces outside straight quotes.
std::vector<Entry> parse_entries(const std::string& text, const std::string& file);

/// "a.b=value", where the value is YAML. With ":=", a map replaces what stands under that key, and
/// is not merged with it. The value of a key in `text_keys` is taken as it is, unless it is "null".
std::vector<Entry> parse_override(const std::string& argument,
                                  const std::set<std::string>& text_keys = {});

}  // namespace lockstep::trainer
