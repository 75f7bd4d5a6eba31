#include "rows.h"

#include <fmt/format.h>

namespace lockstep::trainer::language {
namespace {

constexpr size_t kLongestLine = size_t{64} << 20;
constexpr uint64_t kChunk = 1 << 20;
// With the bytes of a byte order mark.
constexpr std::string_view kBlank = " \t\r\xEF\xBB\xBF";

using Ids = std::vector<int32_t>;

// What is wrong with a line. The reader adds where it is.
struct Fault {
  std::string text;
};

Ids read_ids(const io::Json& line, const std::string& key, int64_t vocabulary) {
  if (!line.is_object() || !line.contains(key) || !line[key].is_array())
    throw Fault{fmt::format(
        "it has no list \"{}\". Give every row its token ids, or only text with data.format chat.",
        key)};
  Ids ids;
  for (const io::Json& id : line[key]) {
    const bool is_ignored =
        key.ends_with("labels") && id.is_number() && id.get<double>() == kIgnored;
    if (!id.is_number_integer() || !((id >= 0 && id < vocabulary) || is_ignored)) {
      throw Fault{
          fmt::format("\"{}\" has {}, but the model's tokens go from 0 to {}. Use the "
                      "model's own tokenizer.",
                      key, io::to_text(id).substr(0, 40), vocabulary - 1)};
    }
    ids.push_back(id.get<int32_t>());
  }
  if (ids.empty()) throw Fault{fmt::format("\"{}\" is empty.", key)};
  return ids;
}

TokenRun read_run(const io::Json& line, const std::string& ids, const std::string& labels,
                  int64_t vocabulary) {
  TokenRun run{read_ids(line, ids, vocabulary), read_ids(line, labels, vocabulary)};
  if (run.tokens.size() == run.labels.size()) return run;
  throw Fault{fmt::format("it has {} {} but {} {}. Give one label a token, unshifted.",
                          run.tokens.size(), ids, run.labels.size(), labels)};
}

std::vector<TokenRun> read_pair(const io::Json& line, int64_t vocabulary) {
  const Ids prompt = read_ids(line, "prompt_ids", vocabulary);
  std::vector<TokenRun> sides;
  for (const std::string side : {"chosen", "rejected"}) {
    // An answer of several turns has labels of its own.
    const std::string labels =
        fmt::format("{}_{}", side, line.contains(side + "_labels") ? "labels" : "ids");
    TokenRun& run = sides.emplace_back(read_run(line, side + "_ids", labels, vocabulary));
    run.tokens.insert(run.tokens.begin(), prompt.begin(), prompt.end());
    run.labels.insert(run.labels.begin(), prompt.size(), kIgnored);
  }
  return sides;
}

TokenRun read_prompt(const io::Json& line, int64_t vocabulary) {
  const bool is_plain = line.contains("prompt_ids") || !line.contains("input_ids");
  Ids tokens = read_ids(line, is_plain ? "prompt_ids" : "input_ids", vocabulary);
  if (!is_plain && line.contains("labels")) {
    const Ids labels = read_run(line, "input_ids", "labels", vocabulary).labels;
    const auto last = std::find_if(labels.rbegin(), labels.rend(),
                                   [](int32_t label) { return label != kIgnored; });
    const auto before = std::find(last, labels.rend(), kIgnored);
    if (before != labels.rend()) tokens.resize(labels.rend() - before);
  }
  return {tokens, Ids(tokens.size(), kIgnored)};
}

// Whether a column with a number for each token leaves the result as it is without that column.
bool is_redundant(const std::string& name, const io::Json& values, const TokenRun& run) {
  const auto last_target = std::find_if(run.labels.rbegin(), run.labels.rend(),
                                        [](int32_t label) { return label != kIgnored; });
  // What follows the last target has no effect on it. A prompt has no target, and all of it counts.
  const size_t used =
      last_target == run.labels.rend() ? run.labels.size() : run.labels.rend() - last_target;
  for (size_t at = 0; at < used; ++at) {
    const bool is_one = values[at] == 1 || values[at] == true;
    if (name == "attention_mask") {
      if (!is_one) return false;
    } else if (name.ends_with("mask") || name.ends_with("masks")) {
      if (!is_one && run.labels[at] != kIgnored) return false;
    } else if (values[at] != (name == "position_ids" ? io::Json(at) : values[0])) {
      return false;
    }
  }
  return true;
}

// Tokenizers and collators leave such columns. A prompt's others are for the rewards.
void check_token_columns(const io::Json& line, const RowFormat& format, const TokenRun& run) {
  const size_t tokens = line.at(line.contains("input_ids") ? "input_ids" : "prompt_ids").size();
  for (const auto& [name, values] : line.items()) {
    if (name == "labels" || (name.ends_with("_ids") && name != "position_ids") ||
        (format.kind == RowKind::prompt && name != "attention_mask") ||
        std::ranges::count(format.ignored, name) > 0)
      continue;
    if (!values.is_array() || values.size() != tokens || tokens < run.tokens.size() ||
        is_redundant(name, values, run))
      continue;
    throw Fault{
        fmt::format("its \"{:.40}\" would change the result, and is not read. Remove any padding "
                    "and give -100 as the label of what is masked, or list it in "
                    "data.ignore_columns.",
                    name)};
  }
}

void read_images(const io::Json& line, const RowFormat& format, Row& row) {
  // One path iterates as a list of itself.
  for (const io::Json& path : line.value("images", io::Json())) {
    if (!path.is_string()) throw Fault{"\"images\" has to be a list of paths."};
    row.images.push_back(format.source.parent_path() / path.get<std::string>());
  }
  if (!row.images.empty() && !format.image_token)
    throw Fault{"it has images, and this model reads only text. Use Qwen2.5-VL, or remove them."};
  for (const TokenRun& side : row.sides) {
    const int64_t tokens = std::ranges::count(side.tokens, format.image_token.value_or(-1));
    if (tokens == std::ssize(row.images)) continue;
    throw Fault{
        fmt::format("it has {} images but {} image tokens. Give each image the token {} once.",
                    row.images.size(), tokens, format.image_token.value_or(-1))};
  }
}

// Calls `visit` with each line that is not blank, its offset and its number, until that returns
// false. It stops at a line that is too long, and returns that line's number.
std::optional<int64_t> for_each_line(const io::InputFile& file, const auto& visit) {
  std::string text;
  uint64_t offset = 0;
  int64_t number = 1;
  for (uint64_t at = 0; at < file.size(); at += kChunk) {
    size_t end = text.size();
    text += file.read(at, std::min(kChunk, file.size() - at));
    if (at + kChunk >= file.size()) text += '\n';
    size_t begin = 0;
    for (; (end = text.find('\n', end)) != std::string::npos; begin = ++end, ++number) {
      const std::string_view line = std::string_view(text).substr(begin, end - begin);
      const bool is_blank = line.find_first_not_of(kBlank) == std::string::npos;
      if (!is_blank && !visit(line, offset + begin, number)) return {};
    }
    offset += begin;
    if (text.erase(0, begin).size() >= kLongestLine) return number;
  }
  return {};
}

}  // namespace

void refuse_row(const std::filesystem::path& source, int64_t line, const std::string& fault) {
  throw std::invalid_argument(fmt::format("{}:{}: {}", source.string(), line, fault));
}

Row parse_row(std::string_view text, int64_t number, const RowFormat& format) {
  Row row{.line = number};
  try {
    const io::Json line = io::parse_json(text);
    if (format.is_tokenized) row.line = line.value("_line", number);
    if (format.kind == RowKind::targets)
      row.sides = {read_run(line, "input_ids", "labels", format.vocabulary)};
    if (format.kind == RowKind::pair) row.sides = read_pair(line, format.vocabulary);
    if (format.kind == RowKind::prompt) {
      row.sides = {read_prompt(line, format.vocabulary)};
      row.columns = io::to_text(line.value("_columns", line));
    }
    if (format.kind != RowKind::pair) check_token_columns(line, format, row.sides[0]);
    read_images(line, format, row);
  } catch (const Fault& fault) {
    refuse_row(format.source, row.line, fault.text);
  } catch (const io::Json::exception& error) {
    refuse_row(format.source, row.line,
               fmt::format("it is not JSON ({}). Write one object a line, in UTF-8.",
                           io::describe(error)));
  }
  return row;
}

void RowFile::scan(const std::function<void(const Row&, const RowPlace&)>& visit) const {
  bool is_empty = true;
  const auto add = [&](std::string_view text, uint64_t offset, int64_t number) {
    const Row row = parse_row(text, number, format_);
    visit(row, {offset, text.size(), io::checksum(text), row.line});
    is_empty = false;
    return true;
  };
  if (const std::optional<int64_t> too_long = for_each_line(file_, add))
    refuse_row(format_.source, *too_long, "it is longer than the limit of 64 MiB. Split it.");
  if (is_empty) file_.refuse("it holds no samples.");
}

Row RowFile::read(const RowPlace& place) const {
  std::string text;
  try {
    text = file_.read(place.offset, place.bytes);
  } catch (const std::invalid_argument&) {
    text.clear();  // The file has shrunk.
  }
  if (io::checksum(text) == place.checksum) return parse_row(text, place.line, format_);
  throw std::runtime_error(
      fmt::format("{} has changed since the job read it. Run the same command again to go on with "
                  "what it holds now.",
                  file_.path().string()));
}

bool holds_ids(const std::filesystem::path& path) {
  bool has_ids = false;
  for_each_line(io::InputFile(path), [&](std::string_view text, uint64_t, int64_t) {
    // A long line of text need not be parsed.
    if (text.find("_ids\"") == std::string::npos) return false;
    try {
      const io::Json row = io::parse_json(text);
      has_ids = row.contains("input_ids") || row.contains("prompt_ids");
    } catch (const io::Json::exception&) {
      has_ids = false;
    }
    return false;
  });
  return has_ids;
}

}  // namespace lockstep::trainer::language
