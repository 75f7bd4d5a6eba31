#include "interconnect.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

#include <fmt/format.h>

namespace lockstep::simulator {

using namespace std::chrono_literals;

struct Interconnect::Slot {
  static constexpr size_t kBytes = size_t{1} << 20;

  std::atomic<uint64_t> barriers;
  alignas(64) std::array<char, kBytes> data;
};

// A file without a name leaves nothing behind when the ranks are killed.
std::string Interconnect::create() {
  return fmt::format("/proc/{}/fd/{}", getpid(), memfd_create("nccl", MFD_CLOEXEC));
}

Interconnect::Interconnect(const std::string& name, int rank, int size) : rank_(rank) {
  const size_t bytes = size * sizeof(Slot);
  const int fd = open(name.c_str(), O_RDWR | O_CLOEXEC);
  void* const memory = fd >= 0 && ftruncate(fd, static_cast<off_t>(bytes)) == 0
                           ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                           : MAP_FAILED;
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "the ranks must share one host");
  }
  close(fd);
  slots_ = {static_cast<Slot*>(memory), static_cast<size_t>(size)};
  barrier();
}

Interconnect::~Interconnect() { munmap(slots_.data(), slots_.size_bytes()); }

bool Interconnect::barrier() {
  if (aborted_) return false;
  const uint64_t count = ++slots_[rank_].barriers;
  const auto has_arrived = [&](const Slot& slot) { return slot.barriers >= count; };
  for (auto nap = 20us; !std::ranges::all_of(slots_, has_arrived);
       nap = std::min(nap + 5us, 2000us)) {
    if (aborted_) return false;
    std::this_thread::sleep_for(nap);
  }
  return true;
}

bool Interconnect::agree(const std::string& text) {
  std::array<char, 128> padded{};
  text.copy(padded.data(), padded.size());
  bool same = false;
  share(padded.data(), padded.size(), [&](size_t, size_t bytes, std::span<char* const> ranks) {
    same = std::ranges::all_of(
        ranks, [&](const char* theirs) { return std::memcmp(theirs, padded.data(), bytes) == 0; });
  });
  return same;
}

void Interconnect::share(const void* data, size_t bytes, const Consumer& consume) {
  std::vector<char*> ranks;
  for (Slot& slot : slots_) ranks.push_back(slot.data.data());
  for (size_t offset = 0; offset < bytes && !aborted_; offset += Slot::kBytes) {
    const size_t length = std::min(bytes - offset, Slot::kBytes);
    std::memcpy(ranks[rank_], static_cast<const char*>(data) + offset, length);
    if (barrier()) consume(offset, length, ranks);
    barrier();
  }
}

void Interconnect::wait_for_abort(double seconds) const {
  const auto start = std::chrono::steady_clock::now();
  while (!aborted_ && std::chrono::steady_clock::now() - start < 1s * seconds) {
    std::this_thread::sleep_for(2ms);
  }
}

}  // namespace lockstep::simulator
