#include "report.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace lockstep::simulator {

Report& map_report(const std::filesystem::path& folder, int rank) {
  const std::filesystem::path path = folder / std::to_string(rank);
  const int fd = folder.empty() ? memfd_create("report", MFD_CLOEXEC)
                                : open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* const memory =
      fd >= 0 && ftruncate(fd, sizeof(Report)) == 0
          ? mmap(nullptr, sizeof(Report), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
          : MAP_FAILED;
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot open " + path.string());
  }
  close(fd);
  return *static_cast<Report*>(memory);
}

}  // namespace lockstep::simulator
