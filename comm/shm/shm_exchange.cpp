#include "shm_exchange.h"

#include <algorithm>
#include <array>

#include <lockstep/comm/shm/barrier.h>
#include <lockstep/comm/shm/segment.h>

namespace lockstep::detail {
namespace {

struct alignas(64) Note {
  static constexpr size_t kCapacity = 8000;

  /// Set last. It shares a cache line with the start of the message, so one transfer brings both.
  SharedCounter number;
  Clock::time_point written;
  /// The length of the message from here on, which may be more than this note holds.
  uint64_t remaining;
  std::array<char, kCapacity> bytes;
};

struct Region {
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
      Note& own = region(channel_.rank()).notes[++notes_ % 2];
      own.written = Clock::now();
      own.remaining = message.size();
      message.remove_prefix(message.copy(own.bytes.data(), Note::kCapacity));
      own.number.set(notes_);

      more = false;
      Clock::time_point earliest = own.written;
      Clock::time_point latest;
      for (int rank = 0; rank < channel_.size(); ++rank) {
        Note& note = region(rank).notes[notes_ % 2];
        note.number.wait_for(notes_, channel_.alarm());
        if (first && note.written > latest)
          std::tie(latest, round.last_to_arrive) = std::pair(note.written, rank);
        earliest = std::min(earliest, note.written);
        round.messages[rank].append(note.bytes.data(), std::min(note.remaining, Note::kCapacity));
        more |= note.remaining > Note::kCapacity;
      }
      if (first) round.wait = latest - earliest;
    }
    return round;
  }

 private:
  Region& region(int rank) const { return *reinterpret_cast<Region*>(segment_->region(rank)); }

  const ControlChannel& channel_;
  std::shared_ptr<Segment> segment_;
  uint32_t notes_ = 0;
};

}  // namespace

std::unique_ptr<Exchange> make_shm_exchange(ControlChannel& channel) {
  auto segment = Segment::create(channel, sizeof(Region));
  return segment ? std::make_unique<ShmExchange>(channel, std::move(segment)) : nullptr;
}

}  // namespace lockstep::detail
