#include "adamw_kernel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include <lockstep/comm/wide_vectors.h>

namespace lockstep::detail {
namespace {

// Short blocks let the stores to the mirrors overlap the arithmetic.
constexpr int64_t kAdamwBlock = 64;
constexpr int64_t kAdamwAhead = 512;

// `length` is a std::integral_constant for all blocks but the last, so that its loops are unrolled.
template <class Length>
[[gnu::always_inline]] inline void step_block(const AdamwStep s, const AdamwArrays& arrays,
                                              int64_t begin, Length length) {
  float* __restrict const weights = arrays.weights + begin;
  float* __restrict const exp_avg = arrays.exp_avg + begin;
  float* __restrict const exp_avg_sq = arrays.exp_avg_sq + begin;
  std::array<float, kAdamwBlock> gradients;
  for (int64_t i = 0; i < length; ++i)
    gradients[i] = arrays.gradients[begin + i] / s.gradient_divisor;
  for (int64_t i = 0; i < length; ++i) {
    exp_avg[i] += s.one_minus_beta1 * (gradients[i] - exp_avg[i]);
    exp_avg_sq[i] = (exp_avg_sq[i] * s.beta2) + (s.one_minus_beta2 * gradients[i] * gradients[i]);
    weights[i] =
        (weights[i] * s.decay) -
        (s.step_size * exp_avg[i] / ((std::sqrt(exp_avg_sq[i]) * s.inverse_correction) + s.eps));
  }
  if (arrays.mirrors.empty() && s.gradient_divisor != 1)
    std::copy_n(gradients.begin(), +length, arrays.gradients + begin);
  for (float* const mirror : arrays.mirrors) {
    for (int64_t line = 0; line < length; line += 16)
      __builtin_prefetch(mirror + begin + kAdamwAhead + line, 1);
    std::copy_n(weights, +length, mirror + begin);
  }
}

[[gnu::always_inline]] inline void step_all(const AdamwStep& step, const AdamwArrays& arrays,
                                            int64_t count) {
  int64_t begin = 0;
  for (; begin + kAdamwBlock <= count; begin += kAdamwBlock)
    step_block(step, arrays, begin, std::integral_constant<int64_t, kAdamwBlock>());
  step_block(step, arrays, begin, count - begin);
}

}  // namespace

void adamw_on_cpu(const AdamwStep& step, const AdamwArrays& arrays, int64_t count) {
  with_wide_vectors([&] { step_all(step, arrays, count); });
}

}  // namespace lockstep::detail
