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

Autocast::Autocast(c10::Device device, at::ScalarType dtype)
    : type_(device.type()),
      was_enabled_(at::autocast::is_autocast_enabled(type_)),
      earlier_dtype_(at::autocast::get_autocast_dtype(type_)),
      was_caching_(at::autocast::is_autocast_cache_enabled()) {
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
    throw std::invalid_argument("autocast takes kBFloat16, kHalf, or kFloat for none.");
  }
  at::autocast::set_autocast_enabled(type_, dtype != at::kFloat);
  if (dtype != at::kFloat) at::autocast::set_autocast_dtype(type_, dtype);
  at::autocast::set_autocast_cache_enabled(false);
  ++autocasts;
}

Autocast::~Autocast() {
  at::autocast::set_autocast_enabled(type_, was_enabled_);
  at::autocast::set_autocast_dtype(type_, earlier_dtype_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace lockstep
