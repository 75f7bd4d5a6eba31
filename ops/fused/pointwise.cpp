#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

struct FusedBiasGelu : torch::autograd::Function<FusedBiasGelu> {
  // The result, or with `d_y` the gradient of x and the parts of the bias's.
  static variable_list run(const at::Tensor& x, const at::Tensor& bias, const at::Tensor& d_y) {
    const variable_list in{kernels::packed(x), kernels::packed_floats(bias), kernels::packed(d_y)};
    kernels::BiasGelu problem;
    const int64_t rows = x.numel() / x.size(-1);
    kernels::plan_rows(problem, rows, x.size(-1), x.device(),
                       d_y.defined()
                           ? kernels::rows_for_waves(x.device(), /*waves=*/4, rows,
                                                     x.size(-1) / kernels::kPack, /*least=*/16)
                           : 8);
    variable_list out{
        x.new_empty(x.sizes()),
        d_y.defined() ? x.new_empty({problem.tasks, x.size(-1)}, at::kFloat) : at::Tensor()};
    problem.arrays = {kernels::input(in[0]), kernels::input(in[1]), kernels::input(in[2]),
                      kernels::output(out[0]), kernels::output(out[1])};
    kernels::launch(problem, x.device());
    return out;
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& bias) {
    context->save_for_backward({x, bias});
    return run(x, bias, {})[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    if (at::GradMode::is_enabled())
      return backward_of_plain(saved, gradients[0], [](const variable_list& in) {
        return plain_bias_gelu(in[0], in[1]);
      });
    const variable_list d = run(saved[0], saved[1], gradients[0]);
    return {d[0], kernels::sum_of_parts(d[1])};
  }
};

kernels::Swiglu swiglu_problem(const at::Tensor& gate) {
  kernels::Swiglu problem;
  problem.rows = gate.numel();
  problem.rows_per_task = 1 << 15;
  problem.tasks = kernels::divide_up(problem.rows, problem.rows_per_task);
  return problem;
}

struct FusedSwiglu : torch::autograd::Function<FusedSwiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    const at::Tensor y = gate.new_empty(gate.sizes());
    kernels::Swiglu problem = swiglu_problem(gate);
    problem.arrays = {kernels::input(gate), kernels::input(up), kernels::output(y), {}, {}, {}};
    kernels::launch(problem, gate.device());
    context->save_for_backward({gate, up});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    if (at::GradMode::is_enabled())
      return backward_of_plain(saved, gradients[0],
                               [](const variable_list& in) { return plain_swiglu(in[0], in[1]); });
    const variable_list in{kernels::packed(saved[0]), kernels::packed(saved[1]),
                           kernels::packed(gradients[0])};
    variable_list d{at::empty_like(in[0]), at::empty_like(in[1])};
    kernels::Swiglu problem = swiglu_problem(in[0]);
    problem.arrays = {kernels::input(in[0]), kernels::input(in[1]), {},
                      kernels::input(in[2]), kernels::output(d[0]), kernels::output(d[1])};
    kernels::launch(problem, in[0].device());
    return d;
  }
};

// Its gradient is the rotation the other way, so it is its own backward, to any order.
struct FusedRope : torch::autograd::Function<FusedRope> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin, double direction) {
    const bool are_alike = cos.dtype() == x.dtype() && sin.dtype() == x.dtype();
    const auto angles = are_alike ? kernels::packed : kernels::packed_floats;
    const variable_list in{kernels::packed(x), angles(cos), angles(sin)};
    const at::Tensor y = x.new_empty(x.sizes());
    kernels::Rope problem;
    kernels::plan_rows(problem, x.numel() / x.size(3), x.size(3), x.device(), 1);
    problem.heads = x.size(2);
    problem.positions = x.size(1);
    problem.direction = static_cast<float>(direction);
    problem.arrays = {kernels::input(in[0]), kernels::input(in[1]), kernels::input(in[2]),
                      kernels::output(y)};
    kernels::launch(problem, x.device());
    context->save_for_backward({cos, sin});
    context->saved_data["direction"] = direction;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {apply(gradients[0], saved[0], saved[1], -context->saved_data["direction"].toDouble()),
            {},
            {},
            {}};
  }
};

void check_gelu(const at::Tensor& x) {
  check_at_first_use("bias_gelu", x.device(), {dtype_code(x)}, [&](auto& random) {
    return std::vector<Trial>{
        {{random.like(x, {37, 40}), random({40})},
         [](const auto& in) { return variable_list{FusedBiasGelu::apply(in[0], in[1])}; },
         [](const auto& in) { return variable_list{plain_bias_gelu(in[0], in[1])}; }}};
  });
}

void check_swiglu(const at::Tensor& gate) {
  check_at_first_use("swiglu", gate.device(), {dtype_code(gate)}, [&](auto& random) {
    return std::vector<Trial>{
        {{random.like(gate, {67, 40}), random.like(gate, {67, 40})},
         [](const auto& in) { return variable_list{FusedSwiglu::apply(in[0], in[1])}; },
         [](const auto& in) { return variable_list{plain_swiglu(in[0], in[1])}; }}};
  });
}

void check_rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  check_at_first_use(
      "rope", x.device(), {dtype_code(x), dtype_code(cos), dtype_code(sin)}, [&](auto& random) {
        return std::vector<Trial>{
            {{random.like(x, {2, 5, 6, 24}), random.like(cos, {5, 1, 12}, false),
              random.like(sin, {5, 1, 12}, false)},
             [](const auto& in) {
               return variable_list{FusedRope::apply(in[0], in[1], in[2], 1.0)};
             },
             [](const auto& in) { return variable_list{plain_rope(in[0], in[1], in[2])}; }}};
      });
}

}  // namespace

at::Tensor plain_bias_gelu(const at::Tensor& x, const at::Tensor& bias) {
  return at::gelu(x + bias).to(x.scalar_type());
}

at::Tensor bias_gelu(const at::Tensor& x, const at::Tensor& bias) {
  if (!kernels::has_kernels(x) || !kernels::has_kernels(bias) || x.numel() == 0 ||
      bias.sizes() != at::IntArrayRef{x.size(-1)})
    return plain_bias_gelu(x, bias);
  check_one_device("bias_gelu", {x, bias});
  check_gelu(x);
  return FusedBiasGelu::apply(x, bias);
}

at::Tensor plain_swiglu(const at::Tensor& gate, const at::Tensor& up) {
  return at::silu(gate) * up;
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  if (!kernels::has_kernels(gate) || !gate.options().type_equal(up.options()) ||
      !gate.is_same_size(up))
    return plain_swiglu(gate, up);
  check_one_device("swiglu", {gate, up});
  check_swiglu(gate);
  return FusedSwiglu::apply(kernels::packed(gate), kernels::packed(up));
}

at::Tensor plain_rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const auto halves = x.chunk(2, -1);
  return at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1)
      .to(x.scalar_type());
}

at::Tensor rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const auto fits = [&](const at::Tensor& angles) {
    return kernels::has_kernels(angles) &&
           angles.sizes() == at::IntArrayRef{x.size(1), 1, x.size(3) / 2};
  };
  if (!kernels::has_kernels(x) || x.dim() != 4 || x.numel() == 0 || x.size(3) % 2 != 0 ||
      !fits(cos) || !fits(sin))
    return plain_rope(x, cos, sin);
  check_one_device("rope", {x, cos, sin});
  check_rope(x, cos, sin);
  return FusedRope::apply(x, cos, sin, 1.0);
}

}  // namespace lockstep::models::detail
