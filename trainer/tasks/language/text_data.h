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

  bool is_text() const { return format_ == "chat"; }
  /// Those of the model, and with text the tokenizer's.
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
  std::vector<MeasuredRow> read(const std::filesystem::path& source, RowKind kind);
  std::vector<MeasuredRow> fit(std::vector<Row> rows, const std::filesystem::path& source,
                               RowKind kind) const;

  std::string format_ = "jsonl";
  std::optional<int64_t> max_length_;
  bool packing_ = false;
  double val_fraction_ = 0;
  std::filesystem::path chat_template_;
  bool raw_strings_ = false;

  Context* context_ = nullptr;
  const Policy* policy_ = nullptr;
  std::vector<int64_t> end_tokens_;
  mutable Helper helper_;
};

}  // namespace lockstep::trainer::language
