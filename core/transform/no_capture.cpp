#include <stdexcept>

#include "capture.h"

namespace lockstep::detail {

bool is_capturing(c10::Device /*device*/) { return false; }

std::vector<Launches> capture(c10::Device /*device*/, const std::vector<Launches>& /*parts*/) {
  throw std::runtime_error("this lockstep has no CUDA graphs. Build it against a CUDA LibTorch.");
}

}  // namespace lockstep::detail
