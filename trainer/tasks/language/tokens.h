#pragma once

#include <filesystem>

#include <lockstep/data/dataset.h>

namespace lockstep::trainer::language {

struct TokenLimits {
  int64_t vocabulary;
  int64_t positions;
};

/// JSON lines of token ids. A batch has "input" and "labels", padded on the right with label -100.
/// The labels stay on the host, which picks rows by them.
class Tokens final : public data::Dataset {
 public:
  /// A line has `input_ids` and unshifted `labels`. With `pairs` it has `prompt_ids`, `chosen_ids`
  /// and `rejected_ids`, and a batch has the chosen rows and then the rejected ones.
  Tokens(const std::filesystem::path& path, TokenLimits limits, bool pairs);

  int64_t size() const override { return std::ssize(samples_); }
  data::Batch load(const data::Request& request) const override;
  uint64_t fingerprint() const override { return fingerprint_; }
  bool needs_decoding() const override { return false; }

  /// The tokens of the longest row.
  int64_t longest() const { return longest_; }

  struct Row {
    std::vector<int32_t> tokens;
    std::vector<int32_t> labels;
  };

 private:
  void add(std::string_view line, TokenLimits limits);

  bool pairs_;
  uint64_t fingerprint_ = 0;
  int64_t longest_ = 0;
  std::vector<std::vector<Row>> samples_;
};

}  // namespace lockstep::trainer::language
