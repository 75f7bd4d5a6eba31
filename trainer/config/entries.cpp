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

// Web pages and word processors bring these in, and YAML reads them as letters.
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
constexpr std::array<std::string_view, 5> kCurlyQuotes{"“", "”", "‘", "’", "„"};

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
      entry.values.push_back(node.Scalar());
    } else if (node.IsSequence()) {
      entry.kind = Entry::Kind::list;
      for (const YAML::Node& element : node) {
        count(entry.where, depth);
        if (!element.IsScalar())
          fail(entry.where, entry.key + ": a list may hold only plain values.");
        entry.values.push_back(element.Scalar());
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

// Checks the text as it is parsed, and notes where each document starts. yaml-cpp's LoadAll cannot
// count the documents, because it never ends on some malformed text.
struct DocumentChecker final : YAML::EventHandler {
  explicit DocumentChecker(const Flattener& flattener) : flattener(flattener) {}

  void OnDocumentStart(const YAML::Mark& mark) override { start = mark; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t,
                const std::string& text) override {
    filled = true;
    if (tag != "?") return;  // It is in straight quotes, or a block.
    if (text.find(kNoBreakSpace) != std::string::npos) {
      Flattener::fail(flattener.where(mark),
                      fmt::format("\"{:.60}\" has a no-break space (U+00A0). Type a plain space in "
                                  "its place, or put straight quotes around a text that needs it.",
                                  text));
    }
    if (std::ranges::any_of(kCurlyQuotes, [&](auto quote) { return text.starts_with(quote); })) {
      Flattener::fail(
          flattener.where(mark),
          fmt::format("{:.60} starts with a curly quote. Type straight quotes (\") in "
                      "place of the curly ones, or around them if they are part of the text.",
                      text));
    }
  }
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

  const Flattener& flattener;
  YAML::Mark start;
  bool filled = false;
};

YAML::Node load_one_document(const std::string& text, const Flattener& flattener) {
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    DocumentChecker checker(flattener);
    for (int documents = 1; parser.HandleNextDocument(checker); ++documents) {
      if (documents > 2 || (std::exchange(checker.filled, false) && documents > 1)) {
        Flattener::fail(flattener.where(checker.start), "a second document starts here. Keep one.");
      }
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    const bool has_no_break_space = text.find(kNoBreakSpace) != std::string::npos;
    Flattener::fail(
        flattener.where(error.mark),
        fmt::format("this is not valid YAML ({:.200}). Indent with spaces, write "
                    "\"key: value\", and quote a value that starts with * or has \": \".{}",
                    error.msg,
                    has_no_break_space ? " The text has a no-break space (U+00A0), which may be "
                                         "the cause. Type a plain space in its place."
                                       : ""));
  }
}

// yaml-cpp counts no new line after a lone CR, so it would get the indentation wrong.
void refuse_lone_carriage_return(const std::string& text, const std::string& file) {
  if (text.find('\0') != std::string::npos) return;  // In UTF-16, other letters have that byte too.
  for (size_t at = text.find('\r'); at < text.size(); at = text.find('\r', at + 1)) {
    if (text[at + 1] == '\n') continue;
    const auto line = 1 + std::ranges::count(std::string_view(text).substr(0, at), '\n');
    Flattener::fail(fmt::format("{}:{}", file, line),
                    "this line ends in a lone CR. Save the file with LF or CRLF line endings.");
  }
}

}  // namespace

std::vector<Entry> parse_entries(const std::string& text, const std::string& file) {
  refuse_lone_carriage_return(text, file);
  Flattener flattener(file);
  const YAML::Node root = load_one_document(text, flattener);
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
