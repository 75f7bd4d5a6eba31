#include "timestamp.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::detail {

Timestamp::Timestamp(c10::Device device) {
  if (device.is_cpu()) return;
  // LibTorch's default would be an event without timing.
  event_.emplace(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

double Timestamp::milliseconds_since(const Timestamp& earlier) const {
  if (!event_)
    return std::chrono::duration<double, std::milli>(on_host_ - earlier.on_host_).count();
  for (const Timestamp* each : {&earlier, this}) {
    if (!each->reached()) each->event_->synchronize();
  }
  return earlier.event_->elapsedTime(*event_);
}

}  // namespace lockstep::detail
