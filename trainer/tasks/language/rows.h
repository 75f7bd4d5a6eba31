#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/io/file.h>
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
  /// Whether the helper has made the lines of that file's chats, so that each has its `_line`.
  bool is_tokenized = false;
  /// `data.ignore_columns`.
  std::vector<std::string> ignored = {};
};

/// Where a row lies in its file of ids.
struct RowPlace {
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t checksum = 0;
  /// In the user's file.
  int64_t line = 0;
};

/// A file of ids. Its rows stay there until they are needed, so all ranks of a host share one copy
/// in the system's file cache. Any number of threads may read at once.
class RowFile {
 public:
  RowFile(const std::filesystem::path& ids, RowFormat format)
      : file_(ids), format_(std::move(format)) {}

  /// Checks every row, and throws as `parse_row` does.
  void scan(const std::function<void(const Row&, const RowPlace&)>& visit) const;
  /// Throws std::runtime_error if the row is no longer what `scan` found.
  Row read(const RowPlace& place) const;

 private:
  io::InputFile file_;
  RowFormat format_;
};

/// Whether a file's first row has token ids.
bool holds_ids(const std::filesystem::path& path);

/// These throw std::invalid_argument with the file and the line.
Row parse_row(std::string_view text, int64_t number, const RowFormat& format);
[[noreturn]] void refuse_row(const std::filesystem::path& source, int64_t line,
                             const std::string& fault);

}  // namespace lockstep::trainer::language
