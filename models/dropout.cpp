#include "dropout.h"

#include <lockstep/ops/fused.h>

namespace lockstep::models {
namespace {

// A rank without rows counts the draw too.
detail::Mask next_mask(at::IntArrayRef shape, double p, c10::Device device) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout needs a probability from 0 to 1, and not ", p, ".");
  const int64_t rows = shape.empty() ? 1 : shape[0];
  nn::detail::Draws& draws = nn::detail::current_draws();
  const int64_t number = draws.count++;
  if (!draws.seeds.defined() || draws.seeds.numel() == 0 || rows % draws.seeds.numel() != 0)
    return {at::empty({rows}, at::dtype(at::kLong).device(device)).random_(), 0, p};
  draws.move_to(device);
  return {draws.seeds, number, p};
}

}  // namespace

at::Tensor keep_mask(at::IntArrayRef shape, double p, c10::Device device) {
  return detail::values_of(next_mask(shape, p, device), shape);
}

at::Tensor dropout(const at::Tensor& x, double p, bool training) {
  return training && p != 0 ? detail::masked(x, next_mask(x.sizes(), p, x.device())) : x;
}

at::Tensor feature_dropout(const at::Tensor& x, double p, bool training) {
  if (!training || p == 0) return x;
  TORCH_CHECK(x.dim() >= 2, "feature_dropout takes [batch, channels, …], and not ", x.sizes(), ".");
  std::vector<int64_t> shape = x.sizes().slice(0, 2).vec();
  shape.resize(x.dim(), 1);
  return x * models::dropout(x.new_ones(shape), p, training);
}

}  // namespace lockstep::models
