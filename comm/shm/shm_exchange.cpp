#include "shm_exchange.h"

#include <algorithm>
#include <array>

#include <lockstep/comm/shm/barrier.h>
#include <lockstep/comm/shm/segment.h>

namespace lockstep::detail {
namespace {

struct alignas(64) Note {
  static constexpr size_t kCapacity = 8000;

  /// The length of the message from here on, which may be more than this note holds.
  uint64_t remaining;
  std::array<char, kCapacity> bytes;
};

struct Region {
  SharedBarrier barrier;  // only rank 0's is used
  // Used in turn, so that a fast rank can write the next note while a slow one reads the last.
  std::array<Note, 2> notes;
};

class ShmExchange final : public Exchange {
 public:
  ShmExchange(const ControlChannel& channel, std::shared_ptr<Segment> segment)
      : channel_(channel), segment_(std::move(segment)) {}

  Round all_gather(std::string_view message) override {
    Round round{.messages = std::vector<std::string>(channel_.size())};
    for (bool first = true, more = true; more; first = false) {
      turn_ ^= 1U;
      Note& own = region(channel_.rank()).notes[turn_];
      own.remaining = message.size();
      message.remove_prefix(message.copy(own.bytes.data(), Note::kCapacity));
      const int last = region(0).barrier.wait(channel_.rank(), channel_.size(), channel_.alarm());
      if (first) round.last_to_arrive = last;

      more = false;
      for (int rank = 0; rank < channel_.size(); ++rank) {
        const Note& note = region(rank).notes[turn_];
        round.messages[rank].append(note.bytes.data(), std::min(note.remaining, Note::kCapacity));
        more |= note.remaining > Note::kCapacity;
      }
    }
    return round;
  }

 private:
  Region& region(int rank) const { return *reinterpret_cast<Region*>(segment_->region(rank)); }

  const ControlChannel& channel_;
  std::shared_ptr<Segment> segment_;
  unsigned turn_ = 0;
};

}  // namespace

std::unique_ptr<Exchange> make_shm_exchange(ControlChannel& channel) {
  auto segment = Segment::create(channel, sizeof(Region));
  return segment ? std::make_unique<ShmExchange>(channel, std::move(segment)) : nullptr;
}

}  // namespace lockstep::detail
