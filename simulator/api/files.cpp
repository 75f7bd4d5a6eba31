// With --shapes-only, large tensors are zeros, and a checkpoint of them could fill the disk. So
// those stretches become holes in the file, which read as the same zeros.
#include <dlfcn.h>
#include <unistd.h>

#include <cstring>

#include <lockstep/simulator/api/api.h>

namespace lockstep::simulator {
namespace {

bool extends_with_hole(int fd, const char* bytes, size_t count) {
  constexpr size_t kSmallestHole = 1 << 18;
  if (count < kSmallestHole || !too_large_to_compute(count) || bytes[0] != 0 ||
      std::memcmp(bytes, bytes + 1, count - 1) != 0)
    return false;
  const off_t here = lseek(fd, 0, SEEK_CUR);
  if (here < 0) return false;
  const bool extends =
      lseek(fd, 0, SEEK_END) == here && ftruncate(fd, here + static_cast<off_t>(count)) == 0;
  lseek(fd, here + static_cast<off_t>(extends ? count : 0), SEEK_SET);
  return extends;
}

}  // namespace

LOCKSTEP_EXPORT ssize_t write(int fd, const void* buf, size_t n) {
  static const auto next = reinterpret_cast<decltype(&::write)>(dlsym(RTLD_NEXT, "write"));
  return extends_with_hole(fd, static_cast<const char*>(buf), n) ? static_cast<ssize_t>(n)
                                                                 : next(fd, buf, n);
}

}  // namespace lockstep::simulator
