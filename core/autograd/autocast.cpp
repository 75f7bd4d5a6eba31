#include <ATen/autocast_mode.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/precision.h>

namespace lockstep {
namespace {

std::atomic<uint64_t> autocasts = 0;

}  // namespace

uint64_t detail::autocasts_begun() { return autocasts; }

at::ScalarType detail::autocast_dtype(c10::DeviceType type) {
  return at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type)
                                                 : at::kFloat;
}

Scope detail::without_autocast_cache() {
  const bool was_enabled = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  return defer([was_enabled] { at::autocast::set_autocast_cache_enabled(was_enabled); });
}

Autocast::Autocast(c10::Device device, at::ScalarType dtype) {
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
    throw std::invalid_argument("autocast takes kBFloat16, kHalf, or kFloat for none.");
  }
  const c10::DeviceType type = device.type();
  restore_ = detail::defer([type, was_enabled = at::autocast::is_autocast_enabled(type),
                            earlier_dtype = at::autocast::get_autocast_dtype(type),
                            uncached = detail::without_autocast_cache()] {
    at::autocast::set_autocast_enabled(type, was_enabled);
    at::autocast::set_autocast_dtype(type, earlier_dtype);
  });
  at::autocast::set_autocast_enabled(type, dtype != at::kFloat);
  if (dtype != at::kFloat) at::autocast::set_autocast_dtype(type, dtype);
  ++autocasts;
}

}  // namespace lockstep
