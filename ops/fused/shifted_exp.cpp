#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

Exponentials fused_shifted_exp(const at::Tensor& logits, const at::Tensor& shift,
                               const at::Tensor& scale, at::ScalarType dtype) {
  const std::array in{kernels::packed(logits), shift.contiguous(), kernels::packed(scale)};
  const Exponentials out{dtype == at::kFloat ? in[0] : in[0].new_empty(logits.sizes(), dtype),
                         at::empty_like(in[1])};
  kernels::ShiftedExp problem;
  kernels::plan_rows(problem, logits.size(0), logits.size(1), logits.device(), 1);
  problem.arrays = {kernels::input(in[0]), kernels::input(in[1]), kernels::input(in[2]),
                    kernels::output(out.values), kernels::output(out.sums)};
  kernels::launch(problem, logits.device());
  return out;
}

// A row takes a block two turns, and the second is short.
void check_shifted_exp(c10::Device device, bool scales, at::ScalarType dtype) {
  const auto through = [dtype](decltype(&shifted_exp) function) {
    return [=](const Trial::Tensors& in) -> Trial::Tensors {
      const auto [values, sums] = function(in[0].clone(), in[1], in[2], dtype);
      return {values, sums};
    };
  };
  check_at_first_use(
      "shifted_exp", device, {scales, static_cast<int64_t>(dtype)}, [&](TrialValues& random) {
        const auto floats = [&](int64_t columns) {
          return random({3, columns}, at::kFloat, false);
        };
        return std::vector<Trial>{{{floats(4500), floats(1), scales ? floats(1) : at::Tensor()},
                                   through(fused_shifted_exp),
                                   through(plain_shifted_exp)}};
      });
}

}  // namespace

Exponentials plain_shifted_exp(const at::Tensor& logits, const at::Tensor& shift,
                               const at::Tensor& scale, at::ScalarType dtype) {
  const at::Tensor sums = logits.sub_(shift).exp_().sum(1, /*keepdim=*/true);
  return {(scale.defined() ? logits.mul_(scale) : logits).to(dtype), sums};
}

Exponentials shifted_exp(const at::Tensor& logits, const at::Tensor& shift, const at::Tensor& scale,
                         at::ScalarType dtype) {
  if (logits.scalar_type() != at::kFloat || !kernels::has_kernels(logits) || logits.numel() == 0)
    return plain_shifted_exp(logits, shift, scale, dtype);
  check_shifted_exp(logits.device(), scale.defined(), dtype);
  return fused_shifted_exp(logits, shift, scale, dtype);
}

}  // namespace lockstep::models::detail
