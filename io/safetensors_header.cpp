#include "safetensors_header.h"

namespace lockstep::io {
namespace {

constexpr size_t kLongestPiece = 1 << 16;
constexpr std::string_view kWhitespace = " \t\r\n";

[[noreturn]] void malformed(const std::string& fault) {
  throw Json::other_error::create(0, fault, nullptr);
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

Json parse_piece(std::string_view text) {
  if (text.size() > kLongestPiece) malformed("an entry is longer than 64 KiB");
  return parse_json(text);
}

// The place of the first `wanted` that is outside all strings and brackets, or else the end.
size_t find_outermost(std::string_view text, char wanted) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') quoted = !quoted;
    if (quoted && letter == '\\') ++at;
    if (quoted) continue;
    if (letter == wanted && depth == 0) return at;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
  }
  return text.size();
}

template <class Visit>
void for_each_member(std::string_view object, const Visit& visit) {
  if (!object.starts_with('{') || !object.ends_with('}')) malformed("an object is not closed");
  std::string_view rest = trim(object.substr(1, object.size() - 2));
  for (bool more = !rest.empty(); more;) {
    const std::string_view member = rest.substr(0, find_outermost(rest, ','));
    const size_t colon = find_outermost(member, ':');
    if (colon == member.size()) malformed("a name has no value");
    visit(parse_piece(trim(member.substr(0, colon))).get<std::string>(),
          trim(member.substr(colon + 1)));
    more = member.size() < rest.size();
    rest.remove_prefix(member.size() + (more ? 1 : 0));
  }
}

// A long string is cut where the cut falls inside no character or escape. The longest of those is
// a pair of \u escapes, with 12 bytes.
std::string parse_string(std::string_view text) {
  if (text.size() < 2 || !text.starts_with('"') || !text.ends_with('"'))
    malformed("a value of its metadata is not a string");
  std::string value;
  for (text = text.substr(1, text.size() - 2); !text.empty();) {
    size_t length = std::min(text.size(), kLongestPiece);
    const auto piece = [&] { return '"' + std::string(text.substr(0, length)) + '"'; };
    while (length < text.size() && length < kLongestPiece + 12 && !Json::accept(piece())) ++length;
    value += Json::parse(piece()).get<std::string>();
    text.remove_prefix(length);
  }
  return value;
}

}  // namespace

void visit_safetensors_header(std::string_view text, const HeaderVisitor& visitor) {
  // Some writers pad it with zeros.
  text = trim(text.substr(0, text.find('\0')));
  for_each_member(text, [&](const std::string& name, std::string_view entry) {
    if (name != "__metadata__") return visitor.tensor(name, parse_piece(entry));
    if (entry == "null") return;
    for_each_member(entry, [&](const std::string& key, std::string_view value) {
      visitor.metadata(key, parse_string(value));
    });
  });
}

}  // namespace lockstep::io
