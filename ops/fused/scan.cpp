#include "scan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models {
namespace detail {
namespace {

using kernels::kRoutes;

at::Tensor reference_scan(const variable_list& in, bool has_logs) {
  return cross_scan_reference(
      {in[0], in[1], has_logs ? -in[2].exp() : in[2], in[3], in[4], in[5], in[6]});
}

struct FusedScan : torch::autograd::Function<FusedScan> {
  static ScanInputs inputs_of(const variable_list& in, bool has_logs) {
    return {
        in[0], in[1],   kernels::packed(in[2].t()), in[3].flatten(1, 3), in[4].flatten(1, 3), in[5],
        in[6], has_logs};
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& u, const at::Tensor& delta,
                            const at::Tensor& A, const at::Tensor& B, const at::Tensor& C,
                            const at::Tensor& D, const at::Tensor& bias, ScanPlan plan,
                            bool has_logs) {
    const auto [y, saved] = scan_forward(inputs_of({u, delta, A, B, C, D, bias}, has_logs), plan);
    context->save_for_backward({u, delta, A, B, C, D, bias, saved});
    context->saved_data["plan"] =
        std::tuple(plan.chunks, plan.channels_per_task, plan.routes_at_once);
    context->saved_data["has_logs"] = has_logs;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list in = context->get_saved_variables();
    const at::Tensor saved = in.back();
    in.pop_back();
    const bool has_logs = context->saved_data["has_logs"].toBool();
    if (at::GradMode::is_enabled()) {
      variable_list result = backward_of_plain(
          in, gradients[0], [&](const variable_list& x) { return reference_scan(x, has_logs); });
      result.resize(in.size() + 2);
      return result;
    }
    const auto plan = std::make_from_tuple<ScanPlan>(
        context->saved_data["plan"].to<std::tuple<int64_t, int64_t, bool>>());
    const ScanGradients d = scan_backward(inputs_of(in, has_logs), saved, gradients[0], plan);
    const variable_list d_states = kernels::sum_of_parts(d.states).chunk(2, 2);
    return {d.u,    d.delta, d.A, d_states[0].reshape_as(in[3]), d_states[1].reshape_as(in[4]), d.D,
            d.bias, {},      {}};
  }
};

void check_shapes(const CrossScan& inputs) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  if (!u.defined() || u.dim() != 4 || !A.defined() || A.dim() != 2 ||
      u.size(1) * u.size(2) * u.size(3) * A.size(1) == 0) {
    throw std::invalid_argument(
        "cross_scan: u must be [batch, H, W, E] and A [4E, N], none of H, W, E and N zero.");
  }
  const auto [batch, H, W, E, N] =
      std::tuple(u.size(0), u.size(1), u.size(2), u.size(3), A.size(1));
  if (H * W * std::max(E + kernels::kPack, 2 * N) > INT32_MAX) {
    throw std::invalid_argument("cross_scan: one sample's map must have fewer than 2^31 elements.");
  }
  const auto expect = [&](const char* name, const at::Tensor& tensor, at::IntArrayRef shape) {
    if (tensor.defined() && tensor.sizes() == shape && tensor.device() == inputs.u.device()) return;
    throw std::invalid_argument(fmt::format(
        "cross_scan: {} must be {} on {}, and is {}.", name, shape, inputs.u.device().str(),
        tensor.defined() ? fmt::format("{} on {}", tensor.sizes(), tensor.device().str())
                         : "undefined"));
  };
  expect("delta", delta, {kRoutes, batch, H, W, E});
  expect("A", A, {kRoutes * E, N});
  expect("B", B, {kRoutes, batch, H, W, N});
  expect("C", C, {kRoutes, batch, H, W, N});
  expect("D", D, {kRoutes * E});
  expect("delta_bias", bias, {kRoutes * E});
}

// A GPU's thread loads a whole pack of channels.
CrossScan with_whole_packs(const CrossScan& in) {
  const int64_t channels = in.u.size(3);
  const auto of_map = [&](const at::Tensor& x) {
    return at::constant_pad_nd(x, {0, kernels::kPack - (channels % kernels::kPack)});
  };
  const auto of_routes = [&](const at::Tensor& x) {
    return of_map(x.unflatten(-1, {kRoutes, channels})).flatten(-2);
  };
  return {of_map(in.u), of_map(in.delta), of_routes(in.A.t()).t(), in.B,
          in.C,         of_routes(in.D),  of_routes(in.delta_bias)};
}

// The result is a sum over the states, so a GPU can take them in groups. The first group adds D·u.
CrossScan with_group_of_states(const CrossScan& in, int64_t first) {
  const auto group = [&](const at::Tensor& x) {
    return x.slice(-1, first, first + kernels::kMostGpuStates);
  };
  return {in.u,         in.delta,    group(in.A),
          group(in.B),  group(in.C), first == 0 ? in.D : at::zeros_like(in.D),
          in.delta_bias};
}

// Brings the inputs into a form that a GPU's kernels take, and checks those at their first use.
at::Tensor checked_scan(const CrossScan& in, at::ScalarType dtype) {
  const int64_t states = in.A.size(1);
  if (in.u.is_cuda() && in.u.size(3) % kernels::kPack != 0)
    return checked_scan(with_whole_packs(in), dtype).narrow(3, 0, in.u.size(3));
  if (in.u.is_cuda() && states > kernels::kMostGpuStates) {
    at::Tensor y = checked_scan(with_group_of_states(in, 0), dtype);
    for (int64_t first = kernels::kMostGpuStates; first < states; first += kernels::kMostGpuStates)
      y = y + checked_scan(with_group_of_states(in, first), dtype);
    return y;
  }
  check_scan(in.u.device(), dtype, states, /*has_logs=*/false);
  return fused_scan({in.u.to(dtype), in.delta.to(dtype), in.A, in.B, in.C, in.D, in.delta_bias});
}

}  // namespace

at::Tensor fused_scan(const CrossScan& inputs, const std::optional<ScanPlan>& plan, bool has_logs) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  const auto fp32 = kernels::packed_floats;
  return FusedScan::apply(kernels::packed(u), kernels::packed(delta), A.to(at::kFloat), fp32(B),
                          fp32(C), fp32(D), fp32(bias),
                          plan ? *plan : plan_scan(u.sizes(), A.size(1), u.device()), has_logs);
}

// The map has more than one segment and more than one run of channels, and the last of each is
// short.
Trial scan_trial(TrialValues& random, at::ScalarType dtype, int64_t states, const ScanPlan& plan,
                 bool has_logs) {
  const at::Tensor logs = random({160, states}, at::kFloat, false);
  return {{random({2, 5, 7, 40}, dtype), random({4, 2, 5, 7, 40}, dtype),
           (has_logs ? logs : -logs.exp()).requires_grad_(), random({4, 2, 5, 7, states}),
           random({4, 2, 5, 7, states}), random({160}), random({160})},
          [=](const variable_list& in) -> variable_list {
            return {fused_scan({in[0], in[1], in[2], in[3], in[4], in[5], in[6]}, plan, has_logs)};
          },
          [=](const variable_list& in) -> variable_list { return {reference_scan(in, has_logs)}; }};
}

void check_scan(c10::Device device, at::ScalarType dtype, int64_t states, bool has_logs) {
  const bool at_once = !at::globalContext().deterministicAlgorithms();
  check_at_first_use("cross_scan", device, {static_cast<int64_t>(dtype), states, has_logs, at_once},
                     [&](TrialValues& random) {
                       std::vector<Trial> trials;
                       for (const int64_t chunks : {1, 2}) {
                         const ScanPlan plan{.chunks = chunks, .routes_at_once = at_once};
                         trials.push_back(scan_trial(random, dtype, states, plan, has_logs));
                       }
                       return trials;
                     });
}

}  // namespace detail

at::Tensor cross_scan(const CrossScan& inputs) {
  detail::check_shapes(inputs);
  const at::Tensor& u = inputs.u;
  const auto dtype = at::promote_types(u.scalar_type(), inputs.delta.scalar_type());
  if (dtype == at::kDouble || !(u.is_cpu() || u.is_cuda())) return cross_scan_reference(inputs);
  return detail::checked_scan(inputs, at::isFloatingType(dtype) ? dtype : at::kFloat);
}

}  // namespace lockstep::models
