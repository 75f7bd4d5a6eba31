#include <ATen/autocast_mode.h>

#include <lockstep/core/backward/weight_casts.h>
#include <lockstep/core/precision.h>

namespace lockstep {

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
  ++detail::WeightCasts::scopes;
}

Autocast::~Autocast() {
  at::autocast::set_autocast_enabled(type_, was_enabled_);
  at::autocast::set_autocast_dtype(type_, earlier_dtype_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

}  // namespace lockstep
