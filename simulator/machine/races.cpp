#include "races.h"

#include <fmt/format.h>

namespace lockstep::simulator {
namespace {

// Bounds the memory of a program whose host never waits for a stream.
constexpr size_t kLaunchesRemembered = 50'000;

const char* verb(const Access& access) { return access.writes ? "writes" : "reads"; }

std::string missing_wait(std::string_view later, const Access& access, std::string_view earlier,
                         const Access& other) {
  return fmt::format(
      "a race: {} {} memory that {} {} on another stream, without waiting for it. {}", later,
      verb(access), earlier, verb(other),
      earlier.starts_with("nccl")
          ? "Call wait() on the collective's Work first."
          : "Record an event on that stream, and have this one wait for it.");
}

std::string missing_record_stream(std::string_view later, std::string_view earlier) {
  return fmt::format(
      "a race: {} reuses the memory of a freed tensor that {} may still be using on another "
      "stream. Call record_stream on a tensor that is used on any stream but the one that "
      "allocated it.",
      later, earlier);
}

}  // namespace

uint64_t VectorClock::tick(size_t stream) {
  raise(stream, of(stream) + 1);
  return of(stream);
}

void VectorClock::raise(size_t stream, uint64_t count) {
  if (stream >= counts_.size()) counts_.resize(stream + 1);
  counts_[stream] = std::max(counts_[stream], count);
}

void VectorClock::merge(const VectorClock& other) {
  for (size_t stream = 0; stream < other.counts_.size(); ++stream) raise(stream, other.of(stream));
}

std::vector<std::string> RaceDetector::launch(size_t stream, const VectorClock& clock,
                                              std::string_view name, std::vector<Access> accesses) {
  std::vector<std::string> races;
  const auto compare = [&](size_t its_stream, const Launch& earlier) {
    for (const Access& access : accesses) {
      for (const Access& other : earlier.accesses) {
        if (!(access.writes || other.writes) || !access.overlaps(other)) continue;
        const Block* const block = block_at(access.address);
        if (block == nullptr || block->serial < earlier.serial) {
          races.push_back(missing_wait(name, access, earlier.name, other));
        } else if (block->finished.of(its_stream) < earlier.number) {
          races.push_back(missing_record_stream(name, earlier.name));
        }
      }
    }
  };
  for (const auto& [its_stream, launches] : history_) {
    for (auto earlier = launches.rbegin();
         earlier != launches.rend() && earlier->number > clock.of(its_stream) && races.empty();
         ++earlier) {
      compare(its_stream, *earlier);
    }
  }
  std::deque<Launch>& own = history_[stream];
  own.push_back({clock.of(stream), ++serial_, name, std::move(accesses)});
  if (own.size() > kLaunchesRemembered) own.pop_front();
  return races;
}

void RaceDetector::allocated(const void* address, size_t bytes, const VectorClock& finished) {
  blocks_[static_cast<const char*>(address)] = {bytes, serial_, finished};
  allocated_bytes_ += static_cast<int64_t>(bytes);
}

void RaceDetector::freed(const void* address) {
  if (const auto block = blocks_.extract(static_cast<const char*>(address))) {
    allocated_bytes_ -= static_cast<int64_t>(block.mapped().bytes);
  }
}

const RaceDetector::Block* RaceDetector::block_at(const void* address) const {
  const auto after = blocks_.upper_bound(static_cast<const char*>(address));
  if (after == blocks_.begin()) return nullptr;
  const auto& [begin, block] = *std::prev(after);
  return address < begin + block.bytes ? &block : nullptr;
}

void RaceDetector::forget(const VectorClock& finished) {
  for (auto& [stream, launches] : history_) {
    while (!launches.empty() && launches.front().number <= finished.of(stream)) {
      launches.pop_front();
    }
  }
}

}  // namespace lockstep::simulator
