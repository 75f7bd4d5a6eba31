#include <fstream>

#include <fmt/format.h>

#include <lockstep/data/dataset.h>
#include <lockstep/io/file.h>
#include <lockstep/io/json.h>

namespace lockstep::data {
namespace {

constexpr int32_t kIgnored = -100;
constexpr size_t kLongestLine = size_t{64} << 20;

using Ids = std::vector<int32_t>;

struct Row {
  Ids tokens;
  Ids labels;
};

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

class Tokens final : public Dataset {
 public:
  Tokens(const std::filesystem::path& path, TokenLimits limits, bool pairs) : pairs_(pairs) {
    const io::InputFile file(path);
    fingerprint_ = file.checksum();
    std::ifstream stream(path, std::ios::binary);
    const std::unique_ptr<char[]> buffer(new char[kLongestLine]);
    int64_t number = 1;
    try {
      for (; stream.getline(buffer.get(), kLongestLine); ++number) {
        const std::string_view line(buffer.get(), stream.gcount() - (stream.eof() ? 0 : 1));
        if (line.find_first_not_of(" \t\r\xEF\xBB\xBF") != std::string::npos) add(line, limits);
      }
      if (!stream.eof()) throw Fault{"it is longer than the limit of 64 MiB."};
    } catch (const Fault& fault) {
      throw std::invalid_argument(fmt::format("{}:{}: {}", path.string(), number, fault.text));
    }
    if (samples_.empty()) file.refuse("it holds no samples.");
  }

  int64_t size() const override { return std::ssize(samples_); }
  uint64_t fingerprint() const override { return fingerprint_; }
  int64_t longest() const { return longest_; }

  Batch load(const Request& request) const override {
    std::vector<const Row*> rows;
    int64_t length = 1;
    for (int side = 0; side < (pairs_ ? 2 : 1); ++side) {
      for (const int64_t index : request.indices) {
        length = std::max(length, std::ssize(rows.emplace_back(&samples_[index][side])->tokens));
      }
    }
    const std::array shape{std::ssize(rows), length};
    Batch batch{.input = at::zeros(shape, at::dtype(at::kLong).pinned_memory(request.pinned)),
                .labels = at::full(shape, kIgnored, at::kLong),
                .indices = request.indices,
                .labels_stay_on_host = true};
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      const auto& [tokens, labels] = *rows[index];
      std::ranges::copy(tokens, batch.input.data_ptr<int64_t>() + (index * length));
      std::ranges::copy(labels, batch.labels.data_ptr<int64_t>() + (index * length));
      // Nothing predicts the first token.
      batch.count +=
          std::ssize(labels) - 1 - std::count(labels.begin() + 1, labels.end(), kIgnored);
    }
    if (pairs_) batch.count = std::ssize(request.indices);
    return batch;
  }

 private:
  void add(std::string_view line, TokenLimits limits) {
    try {
      samples_.push_back((pairs_ ? dpo_rows : sft_rows)(io::parse_json(line), limits.vocabulary));
    } catch (const io::Json::exception& error) {
      throw Fault{fmt::format("it is not JSON ({}). Write one object a line, in UTF-8.",
                              io::describe(error))};
    }
    for (const Row& row : samples_.back()) longest_ = std::max(longest_, std::ssize(row.tokens));
    if (longest_ > limits.positions) {
      throw Fault{fmt::format("it has {} tokens, and the model takes {}. Shorten it.", longest_,
                              limits.positions)};
    }
  }

  bool pairs_;
  uint64_t fingerprint_ = 0;
  int64_t longest_ = 0;
  std::vector<std::vector<Row>> samples_;
};

}  // namespace

std::unique_ptr<Dataset> open_sft(const std::filesystem::path& path, TokenLimits limits) {
  return std::make_unique<Tokens>(path, limits, false);
}

std::unique_ptr<Dataset> open_dpo(const std::filesystem::path& path, TokenLimits limits) {
  return std::make_unique<Tokens>(path, limits, true);
}

int64_t longest_row(const Dataset& tokens) { return dynamic_cast<const Tokens&>(tokens).longest(); }

}  // namespace lockstep::data
