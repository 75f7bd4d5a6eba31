#pragma once

#include <lockstep/trainer/tasks/language/helper.h>
#include <lockstep/trainer/tasks/language/policy.h>
#include <lockstep/trainer/tasks/language/tokens.h>

namespace lockstep::trainer::language {

/// The config's keys for the data, the data sets that they describe, and the way back to text.
class TextData {
 public:
  /// Only rows with targets can be packed.
  void declare(Keys& keys, RowKind kind);

  /// With `as_prompts`, the rows of that kind lose their answers.
  void open(Context& context, const Policy& policy, RowKind kind, bool as_prompts);
  /// In place of that: `val` is one user's turn.
  void open_prompt(Context& context, const Policy& policy, const std::string& prompt,
                   const std::vector<std::filesystem::path>& images);

  /// Whether the rows came as text, and not as token ids.
  bool is_text() const { return is_text_; }
  /// Those of the model, and with text the tokenizer's and the one that ends a turn.
  const std::vector<int64_t>& end_tokens() const { return end_tokens_; }

  /// With `by_tokenizer` as text, and otherwise as the ids themselves.
  std::vector<std::string> decode(const std::vector<std::vector<int64_t>>& ids, bool by_tokenizer,
                                  bool keeps_special = false) const;
  /// The first training row as the model sees it, with its targets in ⟦ ⟧.
  std::string show_row() const;

  std::shared_ptr<Tokens> train;
  std::shared_ptr<Tokens> val;

 private:
  RowFormat row_format(RowKind kind, const std::filesystem::path& source) const;
  io::Json helper_settings(RowKind kind) const;
  MeasuredRow measure(const Row& row, const RowFormat& format) const;
  bool is_left_out(const MeasuredRow& row) const;
  void check_positions(const MeasuredRow& row, const std::filesystem::path& source) const;
  Rows read(const std::string& key, const std::filesystem::path& source, RowKind kind);
  void add_end_tokens(const std::vector<int64_t>& tokens);
  Rows hold_out(Rows& rows, bool as_prompts);
  std::shared_ptr<Tokens> dataset(Rows rows, bool trains) const;

  std::string format_ = "chat";
  std::optional<int64_t> max_length_;
  bool packing_ = false;
  double val_fraction_ = 0;
  std::filesystem::path chat_template_;
  bool raw_strings_ = false;
  std::vector<std::string> ignored_columns_;

  Context* context_ = nullptr;
  const Policy* policy_ = nullptr;
  /// Whether the task has rewards, which get the columns that nothing else reads.
  bool has_rewards_ = false;
  bool is_text_ = false;
  std::vector<int64_t> end_tokens_;
  mutable Helper helper_;
};

}  // namespace lockstep::trainer::language
