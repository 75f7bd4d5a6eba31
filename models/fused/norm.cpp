#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include <lockstep/models/fused.h>
#include <lockstep/models/fused/twin.h>
#include <lockstep/models/kernels/launch.h>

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
               int64_t least_rows) {
  P problem;
  kernels::plan_rows(problem, x.numel() / x.size(-1), x.size(-1), x.device(), least_rows);
  problem.rows_per_sample = problem.rows / x.size(0);
  problem.keep_scale = static_cast<float>(settings.keep_scale);
  problem.gate_stride = gate_rows.defined() ? gate_rows.stride(0) : 0;
  problem.eps = static_cast<float>(settings.eps);
  problem.centres = settings.centres;
  return problem;
}

struct AddNorm : torch::autograd::Function<AddNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const Optional& branch, const Optional& keep, const Optional& weight,
                               const Optional& bias, const Optional& gate, NormSettings settings) {
    const at::Tensor none;
    const variable_list in{packed(x),
                           packed(branch.value_or(none)),
                           packed(keep.value_or(none)),
                           packed(weight.value_or(none)),
                           packed(bias.value_or(none)),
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
        d = backward_of_twin({sum, weight, bias, gate}, d_normed, [&](const variable_list& in) {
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
    const variable_list in{packed(sum),   packed(weight),  packed(bias), kernels::as_rows(gate),
                           packed(d_sum), packed(d_normed)};
    auto problem = norm_problem<kernels::NormBackward>(like, in[3], settings, normalizes ? 8 : 1);
    const at::Tensor d_x = normalizes ? like.new_empty(like.sizes()) : d_sum;
    const bool branch_differs =
        has_branch && (keep.defined() || settings.branch_dtype != d_x.scalar_type());
    const at::Tensor d_branch =
        branch_differs ? like.new_empty(like.sizes(), settings.branch_dtype) : none;
    const at::Tensor d_gate = normalizes && gate.defined() ? gate.new_empty(gate.sizes()) : none;
    const at::Tensor parts =
        normalizes ? like.new_empty({problem.tasks, 2, problem.channels}, at::kFloat) : none;
    problem.arrays = {input(in[0]),     input(keep),    input(in[1]),
                      input(in[2]),     input(in[3]),   input(statistics),
                      input(in[4]),     input(in[5]),   output(normalizes ? d_x : none),
                      output(d_branch), output(d_gate), output(parts)};
    if (normalizes || branch_differs) kernels::launch(problem, like.device());
    const variable_list d_parameters = normalizes ? parts.sum(0).unbind() : variable_list(2);
    return {d_x,
            branch_differs || !has_branch ? d_branch : d_x,
            {},
            d_parameters[0],
            bias.defined() ? d_parameters[1] : none,
            d_gate,
            {}};
  }
};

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
  const bool is_plain_sum = !norm.weight.defined() && !branch.keep.defined() &&
                            (!adds || branch.values.dtype() == x.dtype());
  if (is_plain_sum || !kernels::has_kernels(x) || x.numel() == 0 || norm.dtype == at::kDouble ||
      !fits(branch.values, x.sizes()) || !fits(norm.gate, x.sizes()) ||
      !fits(norm.weight, {x.size(-1)}) || !fits(norm.bias, {x.size(-1)})) {
    return plain_add_norm(x, branch, norm);
  }
  const NormSettings settings{branch.keep_scale, norm.eps, norm.centres, norm.dtype,
                              adds ? branch.values.scalar_type() : at::ScalarType::Undefined};
  const variable_list results =
      AddNorm::apply(x, if_defined(branch.values), if_defined(branch.keep), if_defined(norm.weight),
                     if_defined(norm.bias), if_defined(norm.gate), settings);
  return {results[0], results.size() > 1 ? results[1] : at::Tensor()};
}

}  // namespace lockstep::models::detail
