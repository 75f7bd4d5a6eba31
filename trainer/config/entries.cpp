#include "entries.h"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>
#include <utility>

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

namespace lockstep::trainer {
namespace {

// Anchors let a small file stand for a vast or endless one.
constexpr int kDeepest = 16;
constexpr int kMostNodes = 10'000;

// A word processor curls quotes, and a web page leaves no-break spaces. To YAML both are letters.
std::string as_typed(const YAML::Node& scalar) {
  std::string_view text = scalar.Scalar();
  if (scalar.Tag() != "?") return std::string(text);  // It was in real quotes.
  constexpr std::string_view kSpace = "\xC2\xA0";
  while (text.starts_with(kSpace) || text.starts_with(' '))
    text.remove_prefix(text[0] == ' ' ? 1 : 2);
  while (text.ends_with(kSpace) || text.ends_with(' '))
    text.remove_suffix(text.back() == ' ' ? 1 : 2);
  constexpr std::array<std::string_view, 5> kQuotes{"“", "”", "‘", "’", "„"};
  const bool quoted = text.size() >= 6 && std::ranges::count(kQuotes, text.substr(0, 3)) > 0 &&
                      std::ranges::count(kQuotes, text.substr(text.size() - 3)) > 0;
  if (!quoted) return std::string(text);
  // In “Yes” or “No”, the quotes are part of the text.
  const std::string_view inner = text.substr(3, text.size() - 6);
  return std::string(inner.find(text.substr(0, 3)) == std::string_view::npos ? inner : text);
}

class Flattener {
 public:
  /// Without a file, everything stands on the command line.
  explicit Flattener(std::string file) : file_(std::move(file)) {}

  std::string where(const YAML::Mark& mark) const {
    return file_.empty() ? kCommandLine : fmt::format("{}:{}", file_, mark.line + 1);
  }

  void add(const YAML::Node& node, Entry entry, int depth) {
    count(entry.where, depth);
    ++visits_[node.Mark().pos];
    if (node.IsMap() && node.size() > 0) {
      for (const auto& [key, value] : members(node, depth)) {
        const std::string here = where(key.Mark());
        if (entry.key.empty()) sections_[key.Scalar()] = value.Mark().pos;
        add(value,
            {.key = entry.key.empty() ? key.Scalar() : entry.key + "." + key.Scalar(),
             .where = here,
             .section_where = entry.key.empty() ? here : entry.section_where},
            depth + 1);
      }
      return;
    }
    if (node.IsScalar()) {
      entry.kind = Entry::Kind::scalar;
      entry.values.push_back(as_typed(node));
    } else if (node.IsSequence()) {
      entry.kind = Entry::Kind::list;
      for (const YAML::Node& element : node) {
        count(entry.where, depth);
        if (!element.IsScalar())
          fail(entry.where, entry.key + ": a list may hold only plain values.");
        entry.values.push_back(as_typed(element));
      }
    }
    const auto [first, is_new] = seen_.emplace(entry.key, entry.where);
    if (!is_new) repeated(entry.where, entry.key, first->second);
    if (!entry.key.empty()) entries_.push_back(std::move(entry));
  }

  std::vector<Entry> finish() {
    for (Entry& entry : entries_) {
      const auto section = sections_.find(entry.key.substr(0, entry.key.find('.')));
      entry.in_template = section != sections_.end() && visits_[section->second] > 1;
    }
    return std::move(entries_);
  }

  [[noreturn]] static void fail(const std::string& where, const std::string& fault) {
    throw std::invalid_argument(where + ": " + fault);
  }

 private:
  using Members = std::vector<std::pair<YAML::Node, YAML::Node>>;

  void count(const std::string& where, int depth) {
    if (depth <= kDeepest && ++nodes_ <= kMostNodes) return;
    fail(where, fmt::format("the config nests more than {} deep or has more than {} values. Look "
                            "for an anchor that refers to itself.",
                            kDeepest, kMostNodes));
  }

  [[noreturn]] static void repeated(const std::string& where, const std::string& key,
                                    const std::string& first) {
    fail(where, fmt::format("the key \"{}\" is there twice, first at {}. Keep one.", key, first));
  }

  // A map's own members, then those that "<<" brings in and that it does not have already.
  Members members(const YAML::Node& map, int depth) {
    count(where(map.Mark()), depth);
    Members result;
    std::map<std::string, std::string> taken;
    std::vector<YAML::Node> merged;
    for (const auto& member : map) {
      const std::string here = where(member.first.Mark());
      count(here, depth);
      if (!member.first.IsScalar()) fail(here, "a key must be a plain word.");
      if (member.first.Scalar() == "<<") {
        if (!member.second.IsSequence())
          merged.push_back(member.second);
        else
          for (const YAML::Node& source : member.second) merged.push_back(source);
        continue;
      }
      const auto [first, is_new] = taken.emplace(member.first.Scalar(), here);
      if (!is_new) repeated(here, member.first.Scalar(), first->second);
      result.emplace_back(member.first, member.second);
    }
    for (const YAML::Node& source : merged) {
      if (!source.IsMap())
        fail(where(map.Mark()), "\"<<\" takes the anchor of a section, as in <<: *common.");
      ++visits_[source.Mark().pos];
      for (const auto& member : members(source, depth + 1)) {
        if (taken.emplace(member.first.Scalar(), "").second) result.push_back(member);
      }
    }
    return result;
  }

  std::string file_;
  std::vector<Entry> entries_;
  std::map<std::string, std::string> seen_;
  // Nodes go by their place in the text, which an alias shares with its anchor.
  std::map<std::string, int> sections_;
  std::map<int, int> visits_;
  int nodes_ = 0;
};

// yaml-cpp's LoadAll never ends on some malformed text, so documents are counted as they come.
struct DocumentCounter final : YAML::EventHandler {
  void OnDocumentStart(const YAML::Mark& mark) override { start = mark; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t,
                const std::string&) override {
    filled = true;
  }
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

  YAML::Mark start;
  bool filled = false;
};

YAML::Node load_one_document(const std::string& text, const Flattener& flattener) {
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    DocumentCounter counter;
    for (int documents = 1; parser.HandleNextDocument(counter); ++documents) {
      if (documents > 2 || (std::exchange(counter.filled, false) && documents > 1)) {
        Flattener::fail(flattener.where(counter.start), "a second document starts here. Keep one.");
      }
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    Flattener::fail(
        flattener.where(error.mark),
        fmt::format("this is not valid YAML ({:.200}). Indent with spaces, write "
                    "\"key: value\", and quote a value that starts with * or has \": \".",
                    error.msg));
  }
}

// Text from a web page or a word processor brings spaces and quotes that YAML takes for letters.
std::string plain(std::string text) {
  for (size_t at = 0; (at = text.find('\r', at)) != std::string::npos; ++at) {
    const bool wide = text.find('\0') < 4;  // UTF-16 or 32, which yaml-cpp decodes
    if (wide) return text;
    if (at + 1 == text.size() || text[at + 1] != '\n') text[at] = '\n';
  }
  for (size_t line = 0; line < text.size();
       line = std::min(text.find('\n', line), text.size()) + 1) {
    const size_t colon = std::min(text.find_first_of(":\n", line), text.size());
    for (size_t at = line, end = colon + 1; at <= end && at < text.size(); ++at) {
      if (text.compare(at, 2, "\xC2\xA0") != 0) continue;
      text.replace(at, 2, " ");
      --end;
    }
  }
  return text;
}

}  // namespace

std::vector<Entry> parse_entries(const std::string& text, const std::string& file) {
  Flattener flattener(file);
  const YAML::Node root = load_one_document(plain(text), flattener);
  if (!root.IsMap() && !root.IsNull()) {
    Flattener::fail(flattener.where(root.Mark()), "a config is made of lines such as \"seed: 0\".");
  }
  flattener.add(root, {.where = file}, 0);
  return flattener.finish();
}

std::vector<Entry> parse_override(const std::string& argument,
                                  const std::set<std::string>& text_keys) {
  const size_t equals = argument.find('=');
  if (equals == 0 || equals == std::string::npos) {
    Flattener::fail(kCommandLine, fmt::format("\"{}\" is not an override. Write key=value, as in "
                                              "optimizer.lr=3e-4.",
                                              argument));
  }
  const bool replaces = argument[equals - 1] == ':';
  const Entry entry{argument.substr(0, equals - (replaces ? 1 : 0)), kCommandLine, kCommandLine};
  const std::string value = argument.substr(equals + 1);
  Flattener flattener("");
  // The shell has delimited the value already, so a path may have "#" or ": " in it.
  const bool structured =
      value.empty() || value == "null" ||
      (!text_keys.contains(entry.key) &&
       (value == "~" || std::string_view("[{\"'").find(value[0]) != std::string::npos));
  flattener.add(structured ? load_one_document(value, flattener) : YAML::Node(value), entry, 0);
  std::vector<Entry> entries = flattener.finish();
  // An entry without a value clears its key.
  if (replaces) entries.insert(entries.begin(), entry);
  return entries;
}

}  // namespace lockstep::trainer
