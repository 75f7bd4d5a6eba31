#include "row_seeds.h"

namespace lockstep::nn {

void detail::Draws::move_to(c10::Device device) {
  if (!seeds.defined() || seeds.device() == device) return;
  seeds = seeds.is_cpu() ? seeds.pin_memory().to(device, /*non_blocking=*/true) : seeds.to(device);
}

detail::Draws& detail::current_draws() {
  thread_local Draws draws;
  return draws;
}

RowSeeds::RowSeeds(detail::Draws draws) {
  if (const at::Tensor& seeds = draws.seeds;
      seeds.defined() && (seeds.dim() != 1 || seeds.scalar_type() != at::kLong))
    throw std::invalid_argument("RowSeeds takes one int64 for each row of the batch.");
  outer_ = std::exchange(detail::current_draws(), std::move(draws));
}

RowSeeds::~RowSeeds() { detail::current_draws() = std::move(outer_); }

}  // namespace lockstep::nn
