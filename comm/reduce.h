#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include <lockstep/comm/process_group.h>

namespace lockstep::detail {

std::string_view name(Reduce op);

bool can_reduce(at::ScalarType dtype);

/// Combines the sources, first to last, and writes the result to every target. A target may be a
/// source. 16-bit values are combined in fp32 and rounded once. A NaN wins every min and max.
/// Where a result is not finite, `culprits`, unless it is null, gets a 1 for each source to blame.
void reduce(at::ScalarType dtype, Reduce op, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t bytes, float* culprits = nullptr);

}  // namespace lockstep::detail
