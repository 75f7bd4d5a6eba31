#pragma once

#include <lockstep/trainer/context.h>
#include <lockstep/trainer/tasks/language/helper.h>

namespace lockstep::trainer::language {

/// Chats that the helper has turned into token ids.
struct TokenizedChats {
  /// Lines for `read_rows`, in the cache.
  std::filesystem::path ids;
  /// The tokenizer's own end token, if it has one.
  std::vector<int64_t> end_tokens;
};

/// Tokenizes a file, unless the cache has it for that tokenizer and those `settings`. Of the ranks
/// that share a cache, one does the work. It passes the helper's notes on.
TokenizedChats tokenize_chats(Context& context, Helper& helper, const std::filesystem::path& chats,
                              const std::filesystem::path& tokenizer, io::Json settings);

}  // namespace lockstep::trainer::language
