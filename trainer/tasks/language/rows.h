#pragma once

#include <filesystem>

#include <lockstep/io/json.h>

namespace lockstep::trainer::language {

inline constexpr int32_t kIgnored = -100;

/// What a line has to hold.
enum class RowKind {
  targets,  ///< `input_ids`, and unshifted `labels`.
  pair,     ///< `prompt_ids`, `chosen_ids` and `rejected_ids`.
  prompt,   ///< `prompt_ids`, or else what comes before the last targets.
};

struct TokenRun {
  /// An image is one token here.
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
};

/// One line of the data.
struct Row {
  /// For a pair, the chosen one and the rejected one.
  std::vector<TokenRun> sides;
  std::vector<std::filesystem::path> images;
  /// Its place in the user's file.
  int64_t line = 0;
  /// For a prompt, the user's row as JSON.
  std::string columns = {};
};

struct RowFormat {
  RowKind kind;
  int64_t vocabulary;
  /// That of a model which takes images.
  std::optional<int64_t> image_token;
  /// The user's file, which errors name and image paths start from.
  std::filesystem::path source;
};

/// These throw std::invalid_argument with the file and the line.
Row parse_row(const io::Json& line, int64_t number, const RowFormat& format);
std::vector<Row> read_rows(const std::filesystem::path& ids, const RowFormat& format);
[[noreturn]] void refuse_row(const std::filesystem::path& source, int64_t line,
                             const std::string& fault);

}  // namespace lockstep::trainer::language
