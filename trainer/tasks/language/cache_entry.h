#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include <lockstep/io/json.h>

namespace lockstep::trainer::language {

/// A folder in the cache of tokenized chats, which only this user can enter. It is complete once it
/// has a summary, which holds a checksum of all its files.
class CacheEntry {
 public:
  /// Makes the folder. It also closes the user's other ones, should they be open.
  explicit CacheEntry(uint64_t key);

  const std::filesystem::path& folder() const { return folder_; }

  /// The summary. If the entry is incomplete or damaged, one process calls `fill` while the others
  /// wait. That writes the files and returns their summary, or nothing to leave the entry
  /// incomplete. Its std::invalid_argument also reaches those that wait with the same `rules`.
  std::optional<io::Json> open(const std::string& rules,
                               const std::function<std::optional<io::Json>()>& fill) const;

  /// Throws std::invalid_argument, for a write that has failed with that cause.
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  std::optional<io::Json> intact_summary() const;
  uint64_t checksum(const io::Json& summary) const;
  void write(const std::filesystem::path& file, const std::string& text) const;

  std::filesystem::path folder_;
};

}  // namespace lockstep::trainer::language
