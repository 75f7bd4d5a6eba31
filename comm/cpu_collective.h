#pragma once

#include <cstring>

#include <lockstep/comm/reduce.h>
#include <lockstep/comm/transport.h>

namespace lockstep::detail {

using Sources = c10::SmallVector<const std::byte*, 16>;
using Targets = c10::SmallVector<std::byte*, 16>;

/// Slices start on cache lines, so that two ranks never write to one.
inline constexpr size_t kLine = 64;

struct Range {
  size_t begin = 0;
  size_t bytes = 0;

  Range piece(size_t offset, size_t limit) const {
    offset = std::min(offset, bytes);
    return {begin + offset, std::min(limit, bytes - offset)};
  }
};

/// A collective on CPU tensors, as bytes. Each rank is responsible for one slice of the whole: it
/// reduces it, or sends it.
struct CpuCollective {
  using Kind = Collective::Kind;

  Collective collective;
  int rank;
  int size;
  const std::byte* input = static_cast<const std::byte*>(collective.input.const_data_ptr());
  std::byte* output = static_cast<std::byte*>(collective.output.data_ptr());
  size_t bytes = collective.whole().nbytes();

  bool is(Kind kind) const { return collective.kind == kind; }
  bool reduces() const { return is(Kind::all_reduce) || is(Kind::reduce_scatter); }

  Range slice(int owner) const {
    if (is(Kind::broadcast)) return {0, owner == collective.root ? bytes : 0};
    const size_t length = is(Kind::all_reduce) ? (bytes / size / kLine + 1) * kLine : bytes / size;
    return Range{0, bytes}.piece(owner * length, length);
  }
  std::byte* reduced() const { return is(Kind::all_reduce) ? output + slice(rank).begin : output; }

  void reduce(const Sources& sources, const Targets& targets, size_t length) const {
    const at::Tensor& culprits = collective.non_finite_ranks;
    detail::reduce(collective.input.scalar_type(), collective.op, sources, targets, length,
                   culprits.defined() ? culprits.data_ptr<float>() : nullptr);
  }
  void place_own_input() const {
    std::byte* const place = output + slice(rank).begin;
    if (is(Kind::all_gather) && place != input) std::memmove(place, input, slice(rank).bytes);
  }
};

}  // namespace lockstep::detail
