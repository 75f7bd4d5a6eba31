#pragma once

// All that CUDA graphs need of CUDA's own headers.
#include <functional>

#include <c10/core/Device.h>

namespace lockstep::detail {

using Launches = std::function<void()>;

/// Records the kernels that each part launches, without running them. Each result replays one part
/// on the current stream. The parts share their memory, so they must be replayed in this order.
std::vector<Launches> capture(c10::Device device, const std::vector<Launches>& parts);

/// Whether the current stream is being captured.
bool is_capturing(c10::Device device);

}  // namespace lockstep::detail
