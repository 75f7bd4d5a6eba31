#pragma once

#include <lockstep/io/file.h>

namespace lockstep::io {

class RunningChecksum;

/// A file that appears whole or not at all. Until `commit`, whatever has its name stays as it is.
/// Errors are std::runtime_error, and give the path and the cause.
class OutputFile {
 public:
  /// `tag` goes into the temporary name, for a file that two processes may write at once.
  explicit OutputFile(std::filesystem::path path, const std::string& tag = {});
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  /// Puts the file on the disk and gives it its name. Returns its checksum.
  uint64_t commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::unique_ptr<RunningChecksum> checksum_;
  int fd_ = -1;
};

/// Makes the renames in a folder survive a power cut, where the file system can.
void sync_folder(const std::filesystem::path& folder);

/// Removes what it can of a folder. Use it in place of std::filesystem::remove_all: the libtorch.so
/// of PyTorch's wheels exports a copy of that, which crashes.
void remove_tree(const std::filesystem::path& path);

}  // namespace lockstep::io
