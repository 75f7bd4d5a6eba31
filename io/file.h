#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace lockstep::io {

/// XXH3, 64 bits.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

/// A file that any number of threads can read at once. What is wrong with it is bad input, so
/// errors are std::invalid_argument, and name the path.
class InputFile {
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

  /// Throws "PATH: fault".
  [[noreturn]] void refuse(std::string_view fault) const;

 private:
  void check_range(uint64_t offset, uint64_t bytes) const;

  std::filesystem::path path_;
  int fd_;
  uint64_t size_ = 0;
};

/// A file that appears whole or not at all. Until `commit`, whatever has its name stays as it is.
/// Errors are std::runtime_error, and give the path and the cause.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  /// Puts the file on the disk and gives it its name. Returns its checksum.
  uint64_t commit();

 private:
  class Hash;
  friend class InputFile;

  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::unique_ptr<Hash> hash_;
  int fd_;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Makes the renames in a folder survive a power cut, where the file system can.
void sync_folder(const std::filesystem::path& folder);

/// Removes what it can of a folder. Use it in place of std::filesystem::remove_all: the libtorch.so
/// of PyTorch's wheels exports a copy of that, which crashes.
void remove_tree(const std::filesystem::path& path);

}  // namespace lockstep::io
