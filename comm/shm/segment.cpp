#include "segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace lockstep::detail {
namespace {

bool on_all_ranks(ControlChannel& channel, bool succeeded) {
  const auto answers =
      channel.gather({.operation = "setting up shared memory"}, succeeded ? "yes" : "no");
  return std::ranges::all_of(answers, [](const std::string& answer) { return answer == "yes"; });
}

// MPI keeps sparse files in /dev/shm, and dies of SIGBUS if we take the last free pages.
bool leaves_room(int fd, size_t bytes) {
  struct statvfs space{};
  if (fstatvfs(fd, &space) != 0 || space.f_blocks == 0) return true;
  const size_t free = space.f_bavail * space.f_frsize;
  return bytes + std::min(free / 2, size_t{32} << 20) <= free;
}

// A file in /dev/shm that every rank has opened, and that no longer has a name.
struct SharedFile {
  int fd = -1;

  explicit SharedFile(ControlChannel& channel) {
    // Nobody creates it before all have come, so the name exists only for a moment.
    const std::string name = channel.gather({.operation = "naming shared memory"},
                                            "/lockstep-" + std::to_string(random_number()))[0];
    const std::shared_ptr<void> unlink(nullptr, [&](void*) { shm_unlink(name.c_str()); });
    if (channel.rank() == 0) fd = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
    on_all_ranks(channel, true);
    if (channel.rank() != 0) fd = shm_open(name.c_str(), O_RDWR, 0);
    on_all_ranks(channel, true);
  }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile() {
    if (fd >= 0) close(fd);
  }
};

}  // namespace

std::shared_ptr<Segment> Segment::create(ControlChannel& channel, size_t region_bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  region_bytes = (region_bytes / page + 1) * page;
  const size_t bytes = region_bytes * channel.size();
  SharedFile file(channel);
  if (!on_all_ranks(channel, file.fd >= 0 && leaves_room(file.fd, bytes))) return nullptr;

  // Reserving the pages now turns a later SIGBUS into an error here. Each rank reserves its own,
  // which puts them on its own NUMA node.
  const auto length = static_cast<off_t>(region_bytes);
  void* base = MAP_FAILED;
  if (posix_fallocate(file.fd, channel.rank() * length, length) == 0) {
    base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0);
  }
  std::shared_ptr<Segment> segment;
  if (base != MAP_FAILED) {
    // A model with very many buckets must not use up the program's open files.
    const int kept = file.fd < sysconf(_SC_OPEN_MAX) / 2 ? std::exchange(file.fd, -1) : -1;
    segment = std::make_shared<Segment>(static_cast<std::byte*>(base), region_bytes, channel.size(),
                                        kept);
  }
  return on_all_ranks(channel, segment != nullptr) ? segment : nullptr;
}

Segment::Segment(std::byte* base, size_t region_bytes, int regions, int fd)
    : base_(base),
      region_bytes_(region_bytes),
      regions_(regions),
      fd_(fd),
      in_child_(std::in_place, [this] { stop_sharing(); }) {}

Segment::~Segment() {
  in_child_.reset();
  munmap(base_, region_bytes_ * regions_);
  if (fd_ >= 0) close(fd_);
}

// Gradients and weights live here, so a child's `zero_grad` would change the job's result. A
// private mapping of the file copies only the pages that the child writes. Without one, it may only
// read.
void Segment::stop_sharing() {
  const size_t bytes = region_bytes_ * regions_;
  constexpr int kFlags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
  if (fd_ < 0 || mmap(base_, bytes, PROT_READ | PROT_WRITE, kFlags, fd_, 0) == MAP_FAILED) {
    mprotect(base_, bytes, PROT_READ);
  }
  if (fd_ >= 0) close(std::exchange(fd_, -1));
}

}  // namespace lockstep::detail
