// A collective runs in one of three ways, all of which add in rank order:
//   - a small tensor is copied to a staging buffer before the calls are matched, and read after;
//   - a tensor from `allocate` is in shared memory, so every rank reads and writes it in place;
//   - any other tensor is copied through the staging buffers, piece by piece.
#include "shm.h"

#include <cstring>

#include <ATen/ops/from_blob.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/cpu_collective.h>
#include <lockstep/comm/shm/barrier.h>
#include <lockstep/comm/shm/segment.h>
#include <lockstep/comm/wide_vectors.h>

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;

constexpr size_t kSmall = 8192;

struct StagingBuffer {
  static constexpr size_t kBytes = size_t{256} << 10;

  SharedBarrier barrier;  // only rank 0's is used
  // Used in turn, so that a fast rank can fill one while a slow rank still reads the other.
  alignas(kLine) std::array<std::array<std::byte, kBytes>, 2> halves;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(ControlChannel& channel, std::shared_ptr<Segment> stages)
      : channel_(channel), stages_(std::move(stages)) {}

  Transfer prepare(const Collective& collective) override {
    CpuCollective job{collective, channel_.rank(), channel_.size()};
    if (job.size == 1) {
      return {.run = [job](const auto&) {
        if (job.input != job.output) std::memmove(job.output, job.input, job.bytes);
      }};
    }
    if (collective.input.nbytes() <= kSmall) {
      return {.stage =
                  [this, input = job.input, bytes = collective.input.nbytes()] {
                    turn_ ^= 1U;
                    std::memcpy(stage(channel_.rank()), input, bytes);
                  },
              .run = [this, job = std::move(job)](const auto&) { run_small(job); }};
    }
    const Location location = locate(job.is(Kind::all_gather) ? job.output : job.input);
    return {.note = location.segment ? wire::pack(location.id, location.offset) : "",
            .run = [this, job, location](const auto& notes) {
              const bool all_there =
                  location.segment && std::ranges::count(notes, notes[0]) == job.size;
              all_there ? run_in_place(job, location) : run_staged(job);
            }};
  }

  bool detects_non_finite() const override { return channel_.size() > 1; }

  at::Tensor allocate(int64_t elements, at::ScalarType dtype) override {
    if (channel_.size() == 1 || out_of_memory_) return {};
    const auto segment = Segment::create(channel_, elements * at::elementSize(dtype));
    if (!segment) {
      out_of_memory_ = true;
      if (channel_.rank() == 0) {
        print_lines(
            "warning: too little shared memory for the buckets, so they are copied, which is "
            "slower. "
            "Enlarge /dev/shm (in Docker, with --shm-size).");
      }
      return {};
    }
    std::erase_if(segments_, [](const auto& entry) { return entry.second.expired(); });
    segments_.emplace(++allocations_, segment);
    return at::from_blob(segment->region(channel_.rank()), {elements}, [segment](void*) {}, dtype);
  }

  std::vector<at::Tensor> mirrors_of(const at::Tensor& tensor) const override {
    const Location location = locate(static_cast<const std::byte*>(tensor.const_data_ptr()));
    std::vector<at::Tensor> mirrors;
    for (int rank = 0; location.segment && rank < channel_.size(); ++rank) {
      if (rank == channel_.rank()) continue;
      mirrors.push_back(at::from_blob(
          location.segment->region(rank) + location.offset, tensor.sizes(),
          [segment = location.segment](void*) {}, tensor.options()));
    }
    return mirrors;
  }

 private:
  struct Location {
    std::shared_ptr<Segment> segment;
    int id = 0;
    size_t offset = 0;
  };

  Location locate(const std::byte* address) const {
    for (const auto& [id, weak] : segments_) {
      const auto segment = weak.lock();
      if (!segment) continue;
      const size_t offset = reinterpret_cast<uintptr_t>(address) -
                            reinterpret_cast<uintptr_t>(segment->region(channel_.rank()));
      if (offset < segment->region_bytes()) return {segment, id, offset};
    }
    return {};
  }

  void run_small(const CpuCollective& job) const {
    const Range wanted = job.is(Kind::reduce_scatter) ? job.slice(job.rank) : Range{0, job.bytes};
    Sources sources;
    for (int rank = 0; rank < job.size; ++rank) {
      sources.push_back(stage(rank) + wanted.begin);
      const Range slice = job.slice(rank);
      if (!job.reduces()) std::memcpy(job.output + slice.begin, stage(rank), slice.bytes);
    }
    if (job.reduces()) job.reduce(sources, {job.output}, wanted.bytes);
    // The other ranks have cached the half that is filled next. Asking it back now hides that wait.
    with_wide_vectors([&] {
      const std::byte* const next = stage_of(job.rank).halves[turn_ ^ 1U].data();
      for (size_t line = 0; line < job.collective.input.nbytes(); line += kLine)
        __builtin_prefetch(next + line, 1);
    });
  }

  void run_in_place(const CpuCollective& job, const Location& location) {
    const auto slice_on = [&](int rank, int owner) {
      return location.segment->region(rank) + location.offset + job.slice(owner).begin;
    };
    if (job.reduces()) {
      Targets all;
      for (int rank = 0; rank < job.size; ++rank) all.push_back(slice_on(rank, job.rank));
      job.reduce({all.begin(), all.end()}, job.is(Kind::all_reduce) ? all : Targets{job.output},
                 job.slice(job.rank).bytes);
    } else {
      job.place_own_input();
      for (int rank = 0; rank < job.size; ++rank) {
        if (rank == job.rank) continue;
        std::memcpy(slice_on(rank, job.rank), slice_on(job.rank, job.rank),
                    job.slice(job.rank).bytes);
      }
    }
    barrier();
  }

  void run_staged(const CpuCollective& job) {
    job.place_own_input();
    const size_t limit =
        job.reduces() ? StagingBuffer::kBytes / job.size / kLine * kLine : StagingBuffer::kBytes;
    const size_t longest = job.slice(job.collective.root).bytes;
    for (size_t offset = 0; offset < longest; offset += limit) {
      turn_ ^= 1U;
      job.reduces() ? reduce_piece(job, offset, limit) : gather_piece(job, offset, limit);
    }
  }

  // A sum that all ranks want replaces its terms. So each cache line goes to the piece's owner and
  // comes back, and no rank has to ask for a line only to overwrite it.
  void reduce_piece(const CpuCollective& job, size_t offset, size_t limit) {
    const auto piece_of = [&](int owner) { return job.slice(owner).piece(offset, limit); };
    const auto slot = [&](int rank, int owner) { return stage(rank) + (owner * limit); };
    for (int owner = 0; owner < job.size; ++owner) {
      if (owner == job.rank) continue;
      std::memcpy(slot(job.rank, owner), job.input + piece_of(owner).begin, piece_of(owner).bytes);
    }
    barrier();
    if (const Range own = piece_of(job.rank); own.bytes > 0) {
      Sources sources;
      Targets targets{job.reduced() + offset};
      for (int rank = 0; rank < job.size; ++rank) {
        sources.push_back(rank == job.rank ? job.input + own.begin : slot(rank, job.rank));
        if (rank != job.rank && job.is(Kind::all_reduce)) targets.push_back(slot(rank, job.rank));
      }
      job.reduce(sources, targets, own.bytes);
    }
    if (!job.is(Kind::all_reduce)) return;
    barrier();
    for (int owner = 0; owner < job.size; ++owner) {
      if (owner == job.rank) continue;
      std::memcpy(job.output + piece_of(owner).begin, slot(job.rank, owner), piece_of(owner).bytes);
    }
  }

  void gather_piece(const CpuCollective& job, size_t offset, size_t limit) {
    const Range own = job.slice(job.rank).piece(offset, limit);
    std::memcpy(stage(job.rank), job.output + own.begin, own.bytes);
    barrier();
    for (int owner = 0; owner < job.size; ++owner) {
      const Range piece = job.slice(owner).piece(offset, limit);
      if (owner != job.rank) std::memcpy(job.output + piece.begin, stage(owner), piece.bytes);
    }
  }

  StagingBuffer& stage_of(int rank) const {
    return *reinterpret_cast<StagingBuffer*>(stages_->region(rank));
  }
  std::byte* stage(int rank) const { return stage_of(rank).halves[turn_].data(); }
  void barrier() { stage_of(0).barrier.wait(channel_.size(), channel_.alarm()); }

  ControlChannel& channel_;
  std::shared_ptr<Segment> stages_;
  unsigned turn_ = 0;
  std::map<int, std::weak_ptr<Segment>> segments_;
  int allocations_ = 0;
  bool out_of_memory_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(ControlChannel& channel) {
  if (channel.size() == 1) return std::make_unique<ShmTransport>(channel, nullptr);
  auto stages = Segment::create(channel, sizeof(StagingBuffer));
  return stages ? std::make_unique<ShmTransport>(channel, std::move(stages)) : nullptr;
}

}  // namespace lockstep::detail
