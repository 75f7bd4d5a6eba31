#include "shared_memory.h"

#include <stdexcept>

#include <fmt/format.h>

#include <lockstep/simulator/kernels/grid.h>

namespace lockstep::simulator {
namespace {

[[noreturn]] void fail_in_thread(const char* what) {
  throw std::runtime_error(fmt::format("lane {} of warp {} in block {} {}", position.lane,
                                       position.warp, position.block.x, what));
}

}  // namespace

SharedWord::Accesses SharedWord::Accesses::now() {
  return {position.block_phase, position.warp_phase, static_cast<int16_t>(position.warp),
          static_cast<int16_t>(position.lane)};
}

bool SharedWord::Accesses::races_with(const Accesses& later) const {
  return block_phase == later.block_phase &&
         (warp != later.warp || (warp_phase == later.warp_phase && lane != later.lane));
}

void SharedWord::read() {
  const Accesses own = Accesses::now();
  if (write_.races_with(own))
    fail_in_thread(
        "has a race: it reads shared memory that another thread writes, with no barrier between.");
  if (write_.block_phase < position.first_phase)
    fail_in_thread("reads shared memory that no thread of its block has written before a barrier.");
  if (!reads_.races_with(own)) {
    reads_ = own;
  } else {
    (reads_.warp != own.warp ? reads_.warp : reads_.lane) = kSeveral;
  }
}

void SharedWord::write() {
  const Accesses own = Accesses::now();
  if (write_.races_with(own) || reads_.races_with(own))
    fail_in_thread(
        "has a race: it writes shared memory that another thread uses, with no barrier between.");
  write_ = own;
}

}  // namespace lockstep::simulator
