#include "tokens.h"

#include <fmt/format.h>

#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::trainer::language {
namespace {

constexpr int32_t kIgnored = -100;
constexpr size_t kLongestLine = size_t{64} << 20;

using Ids = std::vector<int32_t>;
using Row = Tokens::Row;

// What is wrong with a line. The reader adds where it is.
struct Fault {
  std::string text;
};

Ids read_ids(const io::Json& line, const char* key, int64_t vocabulary, bool may_ignore = false) {
  if (!line.is_object() || !line.contains(key) || !line[key].is_array()) {
    throw Fault{
        fmt::format("it has no list \"{}\". tools/tokenize_chats.py writes such lines.", key)};
  }
  Ids ids;
  for (const io::Json& id : line[key]) {
    const bool whole = id.is_number_integer();
    if (!whole || !((id >= 0 && id < vocabulary) || (may_ignore && id.get<double>() == kIgnored))) {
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

std::vector<Row> sft_rows(const io::Json& line, int64_t vocabulary) {
  Row row{read_ids(line, "input_ids", vocabulary), read_ids(line, "labels", vocabulary, true)};
  if (row.tokens.size() != row.labels.size()) {
    throw Fault{fmt::format("it has {} input_ids but {} labels. Give one label a token, unshifted.",
                            row.tokens.size(), row.labels.size())};
  }
  return {std::move(row)};
}

std::vector<Row> dpo_rows(const io::Json& line, int64_t vocabulary) {
  const Ids prompt = read_ids(line, "prompt_ids", vocabulary);
  std::vector<Row> rows;
  for (const char* key : {"chosen_ids", "rejected_ids"}) {
    const Ids answer = read_ids(line, key, vocabulary);
    Row& row = rows.emplace_back(Row{prompt, Ids(prompt.size(), kIgnored)});
    row.tokens.insert(row.tokens.end(), answer.begin(), answer.end());
    row.labels.insert(row.labels.end(), answer.begin(), answer.end());
  }
  return rows;
}

}  // namespace

Tokens::Tokens(const std::filesystem::path& path, TokenLimits limits, bool pairs) : pairs_(pairs) {
  constexpr uint64_t kChunk = 1 << 22;
  const io::InputFile file(path);
  int64_t number = 1;
  try {
    std::string text;
    for (uint64_t at = 0; at < file.size(); at += kChunk) {
      const std::string chunk = file.read(at, std::min(kChunk, file.size() - at));
      fingerprint_ = io::checksum(chunk, fingerprint_);
      text += at + kChunk < file.size() ? chunk : chunk + '\n';
      size_t begin = 0;
      for (size_t end = 0; (end = text.find('\n', begin)) != std::string::npos;
           begin = end + 1, ++number) {
        const std::string_view line = std::string_view(text).substr(begin, end - begin);
        if (line.find_first_not_of(" \t\r\xEF\xBB\xBF") != std::string::npos) add(line, limits);
      }
      if (text.erase(0, begin).size() >= kLongestLine)
        throw Fault{"it is longer than the limit of 64 MiB."};
    }
  } catch (const Fault& fault) {
    throw std::invalid_argument(fmt::format("{}:{}: {}", path.string(), number, fault.text));
  }
  if (samples_.empty()) file.refuse("it holds no samples.");
}

void Tokens::add(std::string_view line, TokenLimits limits) {
  try {
    samples_.push_back((pairs_ ? dpo_rows : sft_rows)(io::parse_json(line), limits.vocabulary));
  } catch (const io::Json::exception& error) {
    throw Fault{fmt::format("it is not JSON ({}). Write one object a line, in UTF-8.",
                            io::describe(error))};
  }
  for (const Row& row : samples_.back()) longest_ = std::max(longest_, std::ssize(row.tokens));
  if (longest_ > limits.positions)
    throw Fault{fmt::format("it has {} tokens, and the model takes {}. Shorten it.", longest_,
                            limits.positions)};
}

data::Batch Tokens::load(const data::Request& request) const {
  std::vector<const Row*> rows;
  int64_t length = 1;
  for (int side = 0; side < (pairs_ ? 2 : 1); ++side) {
    for (const int64_t index : request.indices)
      length = std::max(length, std::ssize(rows.emplace_back(&samples_[index][side])->tokens));
  }
  const std::array shape{std::ssize(rows), length};
  const at::Tensor input = at::zeros(shape, at::dtype(at::kLong).pinned_memory(request.pinned));
  const at::Tensor labels = at::full(shape, kIgnored, at::kLong);
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    std::ranges::copy(rows[index]->tokens, input.data_ptr<int64_t>() + (index * length));
    std::ranges::copy(rows[index]->labels, labels.data_ptr<int64_t>() + (index * length));
  }
  return {.tensors = {{"input", input}, {"labels", labels}},
          .indices = request.indices,
          .on_host = {"labels"}};
}

}  // namespace lockstep::trainer::language
