#include "rows.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>

namespace lockstep::trainer::language {
namespace {

constexpr size_t kLongestLine = size_t{64} << 20;

using Ids = std::vector<int32_t>;

// What is wrong with a line. The reader adds where it is.
struct Fault {
  std::string text;
};

Ids read_ids(const io::Json& line, const std::string& key, int64_t vocabulary) {
  if (!line.is_object() || !line.contains(key) || !line[key].is_array())
    throw Fault{fmt::format("it has no list \"{}\". For text, set data.format to chat.", key)};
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

}  // namespace

void refuse_row(const std::filesystem::path& source, int64_t line, const std::string& fault) {
  throw std::invalid_argument(fmt::format("{}:{}: {}", source.string(), line, fault));
}

Row parse_row(const io::Json& line, int64_t number, const RowFormat& format) {
  Row row{.line = number};
  try {
    if (format.kind == RowKind::targets)
      row.sides = {read_run(line, "input_ids", "labels", format.vocabulary)};
    if (format.kind == RowKind::pair) row.sides = read_pair(line, format.vocabulary);
    if (format.kind == RowKind::prompt) {
      row.sides = {read_prompt(line, format.vocabulary)};
      row.columns = io::to_text(line.value("_columns", line));
    }
    read_images(line, format, row);
  } catch (const Fault& fault) {
    refuse_row(format.source, number, fault.text);
  }
  return row;
}

std::vector<Row> read_rows(const std::filesystem::path& ids, const RowFormat& format) {
  constexpr uint64_t kChunk = 1 << 22;
  const io::InputFile file(ids);
  std::vector<Row> rows;
  int64_t number = 1;
  const auto add = [&](std::string_view text) {
    try {
      const io::Json line = io::parse_json(text);
      rows.push_back(
          parse_row(line, ids == format.source ? number : line["_line"].get<int64_t>(), format));
    } catch (const io::Json::exception& error) {
      refuse_row(ids, number,
                 fmt::format("it is not JSON ({}). Write one object a line, in UTF-8.",
                             io::describe(error)));
    }
  };
  std::string text;
  for (uint64_t at = 0; at < file.size(); at += kChunk) {
    text += file.read(at, std::min(kChunk, file.size() - at));
    if (at + kChunk >= file.size()) text += '\n';
    size_t begin = 0;
    for (size_t end = 0; (end = text.find('\n', begin)) != std::string::npos;
         begin = end + 1, ++number) {
      const std::string_view line = std::string_view(text).substr(begin, end - begin);
      if (line.find_first_not_of(" \t\r\xEF\xBB\xBF") != std::string::npos) add(line);
    }
    if (text.erase(0, begin).size() >= kLongestLine)
      refuse_row(ids, number, "it is longer than the limit of 64 MiB.");
  }
  if (rows.empty()) file.refuse("it holds no samples.");
  return rows;
}

}  // namespace lockstep::trainer::language
