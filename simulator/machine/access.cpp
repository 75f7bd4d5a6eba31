#include "access.h"

#include <algorithm>
#include <cstdint>

namespace lockstep::simulator {
namespace {

uintptr_t first_byte(const Access& access) { return reinterpret_cast<uintptr_t>(access.address); }

std::vector<uintptr_t> sorted_runs(const Access& access) {
  std::vector<uintptr_t> starts{first_byte(access)};
  for (const auto [size, stride] : access.dimensions) {
    const size_t inner = starts.size();
    for (size_t index = inner; index < inner * size; ++index) {
      starts.push_back(starts[index - inner] + stride);
    }
  }
  std::ranges::sort(starts);
  return starts;
}

}  // namespace

void Access::repeat(size_t size, size_t stride) {
  if (size == 1 || stride == 0) return;
  if (dimensions.empty() && stride == run_bytes) {
    run_bytes *= size;
  } else {
    dimensions.push_back({size, stride});
  }
}

size_t Access::span() const {
  size_t span = run_bytes;
  for (const auto [size, stride] : dimensions) span += (size - 1) * stride;
  return span;
}

size_t Access::bytes() const {
  size_t bytes = run_bytes;
  for (const Dimension& dimension : dimensions) bytes *= dimension.size;
  return bytes;
}

bool Access::overlaps(const Access& other) const {
  if (run_bytes == 0 || other.run_bytes == 0 ||
      first_byte(*this) >= first_byte(other) + other.span() ||
      first_byte(other) >= first_byte(*this) + span()) {
    return false;
  }
  const std::vector<uintptr_t> theirs = sorted_runs(other);
  return std::ranges::any_of(sorted_runs(*this), [&](uintptr_t start) {
    const auto first = std::ranges::upper_bound(theirs, start - other.run_bytes);
    return first != theirs.end() && *first < start + run_bytes;
  });
}

}  // namespace lockstep::simulator
