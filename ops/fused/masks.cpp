#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

double scale_of(const Mask& mask) { return mask.p < 1 ? 1 / (1 - mask.p) : 0; }

// Without `x`, it writes the mask itself.
void launch_dropout(const Mask& mask, const at::Tensor& x, const at::Tensor& y) {
  if (y.numel() == 0) return;
  const int64_t rows = mask.seeds.numel();
  TORCH_CHECK(y.numel() / rows <= INT32_MAX, "dropout takes at most 2³¹ values for each sample.");
  kernels::Dropout problem;
  kernels::plan_rows(problem, rows, y.numel() / rows, y.device(), 1);
  problem.number = mask.number;
  problem.dropped = static_cast<uint32_t>(std::llround(mask.p * (1U << 31)));
  problem.scale = x.defined() ? static_cast<float>(scale_of(mask)) : 1;
  const at::Tensor seeds = kernels::packed(mask.seeds).view(at::kFloat);
  problem.arrays = {kernels::input(seeds), kernels::input(x), kernels::output(y)};
  kernels::launch(problem, y.device());
}

at::Tensor unchecked_values(const Mask& mask, at::IntArrayRef shape) {
  const at::Tensor values = mask.seeds.new_empty(shape, at::kFloat);
  launch_dropout(mask, {}, values);
  return values;
}

// The gradient passes through the same mask, so backward is this function again.
struct Dropout : torch::autograd::Function<Dropout> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Mask* mask) {
    context->saved_data["mask"] = std::tuple(mask->seeds, mask->number, mask->p);
    const at::Tensor y = x.new_empty(x.sizes());
    launch_dropout(*mask, kernels::packed(x), y);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& of_y) {
    const auto [seeds, number, p] =
        context->saved_data["mask"].to<std::tuple<at::Tensor, int64_t, double>>();
    const Mask mask{seeds, number, p};
    return {apply(of_y[0], &mask), {}};
  }
};

// The CPU's mask is the reference for both kernels.
void check_dropout(c10::Device device, at::ScalarType dtype) {
  check_at_first_use("dropout", device, {static_cast<int64_t>(dtype)}, [&](TrialValues& random) {
    const auto mask_of = [](const Trial::Tensors& in) { return Mask{in[1], 2, 0.25}; };
    const auto kernels = [=](const Trial::Tensors& in) -> Trial::Tensors {
      const Mask mask = mask_of(in);
      return {Dropout::apply(in[0], &mask), in[0] * unchecked_values(mask, in[0].sizes())};
    };
    const auto plain = [=](const Trial::Tensors& in) -> Trial::Tensors {
      const at::Tensor kept = in[0] * unchecked_values(mask_of(in), in[0].sizes());
      return {(kept / 0.75).to(dtype), kept};
    };
    return std::vector<Trial>{
        {{random({3, 900}, dtype), at::arange(3) * 0x123456789}, kernels, plain}};
  });
}

}  // namespace

at::Tensor values_of(const Mask& mask, at::IntArrayRef shape) {
  check_dropout(mask.seeds.device(), at::kFloat);
  return unchecked_values(mask, shape);
}

at::Tensor masked(const at::Tensor& x, const Mask& mask) {
  if (!kernels::has_kernels(x) || x.dim() < 2)
    return x * values_of(mask, x.sizes()).to(x.scalar_type()) * scale_of(mask);
  check_dropout(x.device(), x.scalar_type());
  return Dropout::apply(x, &mask);
}

}  // namespace lockstep::models::detail
