// A disk in trouble, for LD_PRELOAD. While the file $TROUBLE exists, the call $BAD_CALL on a path
// that has $BAD_PATH in it fails with $BAD_ERRNO, or without that does not return.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

namespace {

bool in_trouble() { return access(std::getenv("TROUBLE"), F_OK) == 0; }

bool fails(int fd, std::string_view call) {
  if (call != std::getenv("BAD_CALL") || !in_trouble()) return false;
  std::error_code closed;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), closed);
  if (path.find(std::getenv("BAD_PATH")) == std::string::npos) return false;
  if (const char* const number = std::getenv("BAD_ERRNO")) {
    errno = std::stoi(number);
    return true;
  }
  while (in_trouble()) usleep(20'000);
  return false;
}

}  // namespace

extern "C" ssize_t pread(int fd, void* target, size_t bytes, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  return fails(fd, "pread") ? -1 : real(fd, target, bytes, offset);
}

// It does not wait for the real disk, whose own delays would mix with those of the test.
extern "C" int fsync(int fd) { return fails(fd, "fsync") ? -1 : 0; }
