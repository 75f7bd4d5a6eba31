#include "sampling.h"

namespace lockstep::models::detail {

at::Tensor sample(const at::Tensor& logits, const at::Tensor& uniform,
                  const GenerationOptions& options) {
  if (options.temperature == 0) return logits.argmax(1);
  at::Tensor scores = logits;
  at::Tensor tokens;
  const int64_t kept = options.top_k > 0 ? std::min(options.top_k, logits.size(1)) : logits.size(1);
  if (kept < logits.size(1) || options.top_p < 1) std::tie(scores, tokens) = logits.topk(kept, 1);
  at::Tensor chances = (scores / options.temperature).softmax(1);
  if (options.top_p < 1) chances = chances * (chances.cumsum(1) - chances < options.top_p);
  if (options.min_p > 0) chances = chances * (chances >= options.min_p * chances.amax(1, true));
  // By the inverse of the distribution, so that a draw depends on no generator but its row's own.
  const at::Tensor sums = chances.cumsum(1, at::kDouble);
  const at::Tensor chosen =
      at::searchsorted(sums, uniform.unsqueeze(1) * sums.narrow(1, kept - 1, 1), false,
                       /*right=*/true)
          .clamp_max_(kept - 1);
  return (tokens.defined() ? tokens.gather(1, chosen) : chosen).squeeze(1);
}

}  // namespace lockstep::models::detail
