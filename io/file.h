#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include <lockstep/export.h>

namespace lockstep::io {

/// XXH3, 64 bits.
LOCKSTEP_API uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

/// A file that any number of threads can read at once. Errors name the path. They are
/// std::invalid_argument if the file or its path is at fault, and std::runtime_error if the disk
/// is, since a later try may then succeed.
class LOCKSTEP_API InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  void read(uint64_t offset, uint64_t bytes, void* target) const;
  std::string read(uint64_t offset, uint64_t bytes) const;
  /// The whole file, which is refused if it is longer than `limit`.
  std::string read_all(uint64_t limit) const;
  uint64_t checksum() const;

  /// Throws std::invalid_argument: "PATH: fault".
  [[noreturn]] void refuse(std::string_view fault) const;

 private:
  void check_range(uint64_t offset, uint64_t bytes) const;

  std::filesystem::path path_;
  int fd_ = -1;
  uint64_t size_ = 0;
};

/// The file appears whole or not at all. Throws std::runtime_error with the path and the cause.
LOCKSTEP_API void write_file(const std::filesystem::path& path, std::string_view bytes);

/// What is at a path, with links followed. It throws for an error of the disk, as `InputFile` does,
/// and never takes that for `not_found`.
LOCKSTEP_API std::filesystem::file_type type_of(const std::filesystem::path& path);
inline bool is_there(const std::filesystem::path& path) {
  return type_of(path) != std::filesystem::file_type::not_found;
}

/// With its parents. It throws std::invalid_argument if the path is at fault, and else as above.
LOCKSTEP_API void create_folder(const std::filesystem::path& folder);

enum class Access { read, write };

/// Marks file access of your own, for as long as the result lives. If it stalls, the job names the
/// path at each timeout, and a signal ends the job. lockstep marks all of its own.
[[nodiscard]] LOCKSTEP_API std::shared_ptr<void> watch(Access access,
                                                       const std::filesystem::path& path);

}  // namespace lockstep::io
