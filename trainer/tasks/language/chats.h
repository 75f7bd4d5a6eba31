#pragma once

#include <lockstep/trainer/context.h>
#include <lockstep/trainer/tasks/language/helper.h>

namespace lockstep::trainer::language {

/// A file of chats, and how it is to be tokenized.
struct Chats {
  std::filesystem::path source;
  std::filesystem::path tokenizer;
  /// For the helper's `Converter`.
  io::Json settings;
  /// Gets each line of ids as it is made, so that a bad row is refused before the rest is read.
  Helper::OnLine check;
  /// All that `check` goes by, beside the line.
  std::string rules;
};

/// Chats that the helper has turned into token ids.
struct TokenizedChats {
  /// Lines for `RowFile`, in the cache.
  std::filesystem::path ids;
  /// The tokenizer's own end token, and the one with which the template ends a turn.
  std::vector<int64_t> end_tokens;
  /// Of the bytes that were tokenized.
  uint64_t checksum = 0;
};

/// Tokenizes the file, unless the cache has an intact result for the same inputs. Of the ranks that
/// share a cache, one does the work. It passes the helper's notes on.
TokenizedChats tokenize_chats(Context& context, Helper& helper, const Chats& chats);

}  // namespace lockstep::trainer::language
