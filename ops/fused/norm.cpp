#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

using kernels::input;
using kernels::output;
using kernels::packed;
using Optional = std::optional<at::Tensor>;

at::Tensor kept_part(const at::Tensor& values, const at::Tensor& keep, double scale) {
  if (!keep.defined()) return values;
  std::vector<int64_t> shape(values.dim(), 1);
  shape[0] = keep.size(0);
  return values * (keep * scale).view(shape);
}

struct NormSettings {
  double keep_scale;
  double eps;
  bool centres;
  /// That of the result, or without one that of the branch.
  at::ScalarType dtype;
  /// Undefined if there is no branch.
  at::ScalarType branch_dtype;

  c10::IValue pack() const { return std::tuple(keep_scale, eps, centres, dtype, branch_dtype); }
  static NormSettings unpack(const c10::IValue& value) {
    const auto& all = value.toTupleRef().elements();
    return {all[0].toDouble(), all[1].toDouble(), all[2].toBool(), all[3].toScalarType(),
            all[4].toScalarType()};
  }
};

template <class P>
P norm_problem(const at::Tensor& x, const at::Tensor& gate_rows, const NormSettings& settings,
               int64_t rows_per_gpu_task) {
  P problem;
  kernels::plan_rows(problem, x.numel() / x.size(-1), x.size(-1), x.device(), rows_per_gpu_task);
  problem.rows_per_sample = problem.rows / x.size(0);
  problem.keep_scale = static_cast<float>(settings.keep_scale);
  problem.gate_stride = gate_rows.defined() ? gate_rows.stride(0) : 0;
  problem.eps = static_cast<float>(settings.eps);
  problem.centres = settings.centres;
  problem.stream_type = kernels::type_of(x.scalar_type());
  problem.branch_type = kernels::type_of(settings.dtype);
  return problem;
}

// A GPU's kernels take the parameters in fp32, unless everything is in bf16.
std::array<at::Tensor, 2> packed_parameters(const at::Tensor& x, const at::Tensor& weight,
                                            const at::Tensor& bias, at::ScalarType dtype) {
  const auto is_bf16 = [](const at::Tensor& t) {
    return !t.defined() || t.dtype() == at::kBFloat16;
  };
  const bool fit =
      x.is_cpu() || (dtype == at::kBFloat16 && is_bf16(x) && is_bf16(weight) && is_bf16(bias));
  const auto pack = fit ? packed : kernels::packed_floats;
  return {pack(weight), pack(bias)};
}

struct AddNorm : torch::autograd::Function<AddNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const Optional& branch, const Optional& keep, const Optional& weight,
                               const Optional& bias, const Optional& gate, NormSettings settings) {
    const at::Tensor none;
    const auto parameters =
        packed_parameters(x, weight.value_or(none), bias.value_or(none), settings.dtype);
    const variable_list in{packed(x),
                           packed(branch.value_or(none)),
                           packed(keep.value_or(none)),
                           parameters[0],
                           parameters[1],
                           kernels::as_rows(gate.value_or(none))};
    auto problem = norm_problem<kernels::NormForward>(x, in[5], settings, 1);
    const at::Tensor sum =
        branch ? x.new_empty(x.sizes(), at::promote_types(x.scalar_type(), settings.branch_dtype))
               : x;
    const at::Tensor normed = weight ? x.new_empty(x.sizes(), settings.dtype) : none;
    const at::Tensor statistics = weight ? x.new_empty({problem.rows, 2}, at::kFloat) : none;
    problem.arrays = {input(in[0]),
                      input(in[1]),
                      input(in[2]),
                      input(in[3]),
                      input(in[4]),
                      input(in[5]),
                      output(branch ? sum : none),
                      output(normed),
                      output(statistics)};
    kernels::launch(problem, x.device());
    context->set_materialize_grads(false);
    context->save_for_backward({weight ? sum : none, weight.value_or(none), bias.value_or(none),
                                gate.value_or(none), in[2], statistics});
    context->saved_data["settings"] = settings.pack();
    context->saved_data["trains"] =
        (weight && weight->requires_grad()) || (bias && bias->requires_grad());
    return weight ? variable_list{sum, normed} : variable_list{sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [sum, weight, bias, gate, keep, statistics] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5]);
    const NormSettings settings = NormSettings::unpack(context->saved_data["settings"]);
    const bool has_branch = settings.branch_dtype != at::ScalarType::Undefined;
    const at::Tensor none;
    const at::Tensor& d_sum = gradients[0];
    const at::Tensor& d_normed = gradients.size() > 1 ? gradients[1] : none;
    if (!d_sum.defined() && !d_normed.defined()) return variable_list(7);

    if (at::GradMode::is_enabled()) {
      variable_list d(4);
      if (d_normed.defined()) {
        d = backward_of_plain({sum, weight, bias, gate}, d_normed, [&](const variable_list& in) {
          return plain_add_norm(
                     in[0], {},
                     {in[1], in[2], settings.dtype, in[3], settings.eps, settings.centres})
              .normed;
        });
      }
      if (d_sum.defined()) d[0] = d[0].defined() ? d[0] + d_sum : d_sum;
      return {d[0], has_branch ? kept_part(d[0], keep, settings.keep_scale) : none,
              {},   d[1],
              d[2], d[3],
              {}};
    }

    const bool normalizes = d_normed.defined();
    const at::Tensor& like = normalizes ? sum : d_sum;
    const bool trains = normalizes && context->saved_data["trains"].toBool();
    const auto parameters = packed_parameters(like, weight, bias, settings.dtype);
    const variable_list in{packed(sum),   parameters[0],   parameters[1], kernels::as_rows(gate),
                           packed(d_sum), packed(d_normed)};
    const int64_t width = like.size(-1);
    const int threads = kernels::threads_per_row(width, kernels::kNormBackwardPacks);
    auto problem = norm_problem<kernels::NormBackward>(
        like, in[3], settings,
        trains ? kernels::rows_for_waves(like.device(), /*waves=*/4, like.numel() / width, threads,
                                         /*least=*/4)
               : 4);
    const at::Tensor d_x = normalizes ? like.new_empty(like.sizes()) : d_sum;
    const bool branch_differs =
        has_branch && (keep.defined() || settings.branch_dtype != d_x.scalar_type());
    const at::Tensor d_branch =
        branch_differs ? like.new_empty(like.sizes(), settings.branch_dtype) : none;
    const at::Tensor d_gate = normalizes && gate.defined() ? gate.new_empty(gate.sizes()) : none;
    const at::Tensor parts =
        trains ? like.new_empty({problem.tasks, 2, problem.channels}, at::kFloat) : none;
    problem.arrays = {input(in[0]),     input(keep),    input(in[1]),
                      input(in[2]),     input(in[3]),   input(statistics),
                      input(in[4]),     input(in[5]),   output(normalizes ? d_x : none),
                      output(d_branch), output(d_gate), output(parts)};
    if (normalizes || branch_differs) kernels::launch(problem, like.device());
    const variable_list d_parameters =
        trains ? kernels::sum_of_parts(parts).unbind() : variable_list(2);
    return {d_x,
            branch_differs || !has_branch ? d_branch : d_x,
            {},
            d_parameters[0],
            bias.defined() ? d_parameters[1] : none,
            d_gate,
            {}};
  }
};

at::ScalarType branch_or_result_dtype(const Branch& branch, const Norm& norm) {
  return norm.weight.defined() ? norm.dtype : branch.values.scalar_type();
}

Normed fused_add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const NormSettings settings{
      branch.keep_scale, norm.eps, norm.centres, branch_or_result_dtype(branch, norm),
      branch.values.defined() ? branch.values.scalar_type() : at::ScalarType::Undefined};
  const variable_list results =
      AddNorm::apply(x, if_defined(branch.values), if_defined(branch.keep), if_defined(norm.weight),
                     if_defined(norm.bias), if_defined(norm.gate), settings);
  return {results[0], results.size() > 1 ? results[1] : at::Tensor()};
}

// The branch, the gate and the result must share a dtype. The stream has that too, or one of the
// two is fp32, and the sum must not be wider than x.
bool has_gpu_kernel(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const at::ScalarType dtype = branch_or_result_dtype(branch, norm);
  const auto has_it = [&](const at::Tensor& t) { return !t.defined() || t.dtype() == dtype; };
  return x.size(-1) <= kernels::kWidestGpuNorm && has_it(branch.values) && has_it(norm.gate) &&
         (has_it(x) || x.dtype() == at::kFloat ||
          (dtype == at::kFloat && !branch.values.defined()));
}

// The width decides how many threads share a row, so the trial has the real one.
void check_norm(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const auto trials = [&](TrialValues& random) {
    const std::array<int64_t, 3> shape{3, 2, x.size(-1)};
    const auto parameter = [&](const at::Tensor& model) {
      return random.like(model, x.size(-1), model.defined() && model.requires_grad());
    };
    const auto through = [&](decltype(&plain_add_norm) function) {
      return [&norm, function](const variable_list& in) -> variable_list {
        // A scale of 2 is exact, so both sides round the same sum.
        const auto [sum, normed] = function(in[0], {in[1], in[2], 2},
                                            {in[3], in[4], norm.dtype, in[5], 1e-3, norm.centres});
        return {sum, normed};
      };
    };
    return std::vector<Trial>{
        {{random.like(x, shape), random.like(branch.values, shape),
          branch.keep.defined() ? at::tensor({1.0F, 0.0F, 1.0F}) : at::Tensor(),
          parameter(norm.weight), parameter(norm.bias), random.like(norm.gate, shape)},
         through(fused_add_norm),
         through(plain_add_norm)}};
  };
  check_at_first_use("add_norm", x.device(),
                     {x.size(-1), dtype_code(x), dtype_code(branch.values), dtype_code(branch.keep),
                      dtype_code(norm.weight), dtype_code(norm.bias), dtype_code(norm.gate),
                      static_cast<int64_t>(norm.dtype), norm.centres,
                      norm.weight.defined() && norm.weight.requires_grad()},
                     trials);
}

// LibTorch's fused kernels, for what a GPU has none of ours for, such as the rows of a 70B model.
// They take one dtype, and compute in fp32.
Normed libtorch_add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor sum = plain_add_norm(x, branch, {}).sum;
  if (!norm.weight.defined()) return {sum, {}};
  const bool is_alike = sum.dtype() == norm.weight.dtype() && sum.dtype() == norm.dtype;
  const auto cast = [&](const at::Tensor& t) { return t.to(is_alike ? norm.dtype : at::kFloat); };
  const Optional bias = norm.bias.defined() ? Optional(cast(norm.bias)) : std::nullopt;
  at::Tensor y = norm.centres
                     ? at::layer_norm(cast(sum), x.size(-1), cast(norm.weight), bias, norm.eps)
                     : at::rms_norm(cast(sum), x.size(-1), cast(norm.weight), norm.eps);
  if (bias && !norm.centres) y = y + *bias;
  if (norm.gate.defined()) y = swiglu(cast(norm.gate), y);
  return {sum, y.to(norm.dtype)};
}

}  // namespace

at::ScalarType product_dtype(const at::Tensor& tensor) {
  const c10::DeviceType type = tensor.device().type();
  const bool casts =
      at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type);
  return casts && tensor.scalar_type() != at::kDouble ? at::autocast::get_autocast_dtype(type)
                                                      : tensor.scalar_type();
}

Normed plain_add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::Tensor sum = x;
  if (branch.values.defined()) {
    sum = (x + kept_part(branch.values, branch.keep, branch.keep_scale))
              .to(at::promote_types(x.scalar_type(), branch.values.scalar_type()));
  }
  if (!norm.weight.defined()) return {sum, {}};
  const at::Tensor wide = sum.to(at::toOpMathType(sum.scalar_type()));
  const at::Tensor centred = norm.centres ? wide - wide.mean(-1, true) : wide;
  at::Tensor y = centred * (centred.square().mean(-1, true) + norm.eps).rsqrt() * norm.weight;
  if (norm.bias.defined()) y = y + norm.bias;
  if (norm.gate.defined()) y = y * at::silu(norm.gate.to(y.scalar_type()));
  return {sum, y.to(norm.dtype)};
}

Normed add_norm(const at::Tensor& x, const Branch& branch, const Norm& norm) {
  const auto fits = [&](const at::Tensor& tensor, at::IntArrayRef shape) {
    return !tensor.defined() || (kernels::has_kernels(tensor) && tensor.sizes() == shape &&
                                 tensor.device() == x.device());
  };
  const bool adds = branch.values.defined();
  const bool is_plain_sum =
      !norm.weight.defined() &&
      (!adds || (!branch.keep.defined() && branch.values.dtype() == x.dtype()));
  if (is_plain_sum || !kernels::has_kernels(x) || x.numel() == 0 || norm.dtype == at::kDouble ||
      !fits(branch.values, x.sizes()) || !fits(norm.gate, x.sizes()) ||
      !fits(norm.weight, {x.size(-1)}) || !fits(norm.bias, {x.size(-1)})) {
    return plain_add_norm(x, branch, norm);
  }
  if (x.is_cuda() && !has_gpu_kernel(x, branch, norm)) return libtorch_add_norm(x, branch, norm);
  check_norm(x, branch, norm);
  return fused_add_norm(x, branch, norm);
}

}  // namespace lockstep::models::detail
