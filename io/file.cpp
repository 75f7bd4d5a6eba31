#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include <fmt/format.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <lockstep/io/errors.h>
#include <lockstep/io/output_file.h>

namespace lockstep::io {

class RunningChecksum {
 public:
  RunningChecksum() { XXH3_64bits_reset(&state_); }
  void add(std::string_view bytes) { XXH3_64bits_update(&state_, bytes.data(), bytes.size()); }
  uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  const auto watched = watch(Access::read, path_);
  // O_NONBLOCK, or opening a named pipe would wait for a writer.
  fd_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd_ < 0) throw_read_error(path_, errno);
  struct stat status{};
  const int error = fstat(fd_, &status) == 0 ? 0 : errno;
  size_ = status.st_size;
  if (error == 0 && S_ISREG(status.st_mode)) return;
  close(fd_);
  if (error != 0) throw_read_error(path_, error);
  refuse(S_ISDIR(status.st_mode) ? "this is a folder. Name a file." : "this is not a plain file.");
}

InputFile::~InputFile() { close(fd_); }

void InputFile::refuse(std::string_view fault) const {
  throw std::invalid_argument(fmt::format("{}: {}", path_.string(), fault));
}

void InputFile::check_range(uint64_t offset, uint64_t bytes) const {
  if (offset <= size_ && bytes <= size_ - offset) return;
  refuse(fmt::format("the file is cut short at {} bytes. Copy or download it again.", size_));
}

void InputFile::read(uint64_t offset, uint64_t bytes, void* target) const {
  check_range(offset, bytes);
  const auto watched = watch(Access::read, path_);
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t got = pread(fd_, static_cast<char*>(target) + done, bytes - done,
                              static_cast<off_t>(offset + done));
    if (got == 0) refuse("the file shrank while it was being read.");
    if (got < 0 && errno != EINTR) throw_read_error(path_, errno);
    if (got > 0) done += got;
  }
}

std::string InputFile::read(uint64_t offset, uint64_t bytes) const {
  check_range(offset, bytes);
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

std::string InputFile::read_all(uint64_t limit) const {
  if (size_ > limit) {
    refuse(
        fmt::format("it has {} bytes, and the limit is {}. Is it the right file?", size_, limit));
  }
  return read(0, size_);
}

uint64_t InputFile::checksum() const {
  constexpr uint64_t kChunk = 1 << 20;
  RunningChecksum hash;
  for (uint64_t at = 0; at < size_; at += kChunk) hash.add(read(at, std::min(kChunk, size_ - at)));
  return hash.value();
}

OutputFile::OutputFile(std::filesystem::path path, const std::string& tag)
    : path_(std::move(path)),
      temporary_(path_.string() + tag + ".partial"),
      checksum_(std::make_unique<RunningChecksum>()) {
  const auto watched = watch(Access::write, path_);
  fd_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  check(fd_ >= 0);
}

OutputFile::~OutputFile() {
  if (fd_ < 0) return;
  const auto watched = watch(Access::write, path_);
  close(fd_);
  unlink(temporary_.c_str());
}

void OutputFile::check(bool succeeded) const {
  if (succeeded) return;
  const int error = errno;
  throw std::runtime_error(fmt::format(
      "cannot write {}: {}. {}, or write elsewhere.", path_.string(),
      std::generic_category().message(error),
      error == ENOSPC || error == EDQUOT ? "Free some space" : "Check that folder and its disk"));
}

void OutputFile::write(std::string_view bytes) {
  checksum_->add(bytes);
  const auto watched = watch(Access::write, path_);
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes.remove_prefix(written);
  }
}

uint64_t OutputFile::commit() {
  const auto watched = watch(Access::write, path_);
  check(fsync(fd_) == 0 && rename(temporary_.c_str(), path_.c_str()) == 0);
  close(std::exchange(fd_, -1));
  sync_folder(std::filesystem::absolute(path_).parent_path());
  return checksum_->value();
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  // A job and an `eval` beside it write the same small files.
  OutputFile file(path, fmt::format(".{}", getpid()));
  file.write(bytes);
  file.commit();
}

std::filesystem::file_type type_of(const std::filesystem::path& path) {
  const auto watched = watch(Access::read, path);
  std::error_code error;
  const auto type = std::filesystem::status(path, error).type();
  if (error && !is_fault_of_path(error.value())) throw_read_error(path, error.value());
  // What lies in a folder that may not be read is unknown, and opening it will say so.
  if (error == std::errc::permission_denied) return std::filesystem::file_type::unknown;
  return error ? std::filesystem::file_type::not_found : type;
}

void create_folder(const std::filesystem::path& folder) {
  const auto watched = watch(Access::write, folder);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) return;
  const std::string fault =
      fmt::format("cannot make the folder {}: {}. ", folder.string(), error.message());
  if (is_fault_of_path(error.value()))
    throw std::invalid_argument(fault + "Choose another folder.");
  throw std::runtime_error(fault + "Check the disk, and run the same command again.");
}

void sync_folder(const std::filesystem::path& folder) {
  const auto watched = watch(Access::write, folder);
  const int fd = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return;
  fsync(fd);
  close(fd);
}

void remove_tree(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
      remove_tree(entry->path());
    }
  }
  fs::remove(path, error);
}

}  // namespace lockstep::io
