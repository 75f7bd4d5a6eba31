#include "scan.h"

#include <future>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/models/fused/twin.h>
#include <lockstep/models/kernels/launch.h>

namespace lockstep::models {
namespace detail {
namespace {

using kernels::kRoutes;

struct FusedScan : torch::autograd::Function<FusedScan> {
  static ScanInputs inputs_of(const variable_list& in) {
    return {in[0], in[1], kernels::packed(in[2].t()), in[3].flatten(1, 3), in[4].flatten(1, 3),
            in[5], in[6]};
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& u, const at::Tensor& delta,
                            const at::Tensor& A, const at::Tensor& B, const at::Tensor& C,
                            const at::Tensor& D, const at::Tensor& bias, ScanPlan plan) {
    const auto [y, saved] = scan_forward(inputs_of({u, delta, A, B, C, D, bias}), plan);
    context->save_for_backward({u, delta, A, B, C, D, bias, saved});
    context->saved_data["plan"] =
        std::tuple(plan.segments_per_chunk, plan.channels_per_task, plan.routes_at_once);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list in = context->get_saved_variables();
    const at::Tensor saved = in.back();
    in.pop_back();
    if (at::GradMode::is_enabled()) {
      variable_list result = backward_of_twin(in, gradients[0], [](const variable_list& x) {
        return cross_scan_reference({x[0], x[1], x[2], x[3], x[4], x[5], x[6]});
      });
      result.emplace_back();
      return result;
    }
    const auto plan = std::make_from_tuple<ScanPlan>(
        context->saved_data["plan"].to<std::tuple<int64_t, int64_t, bool>>());
    const ScanGradients d = scan_backward(inputs_of(in), saved, gradients[0], plan);
    const variable_list d_states = d.states.sum(0).chunk(2, 2);
    return {d.u, d.delta, d.A, d_states[0].reshape_as(in[3]), d_states[1].reshape_as(in[4]),
            d.D, d.bias,  {}};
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
  if (H * W * std::max(E, N) > INT32_MAX) {
    throw std::invalid_argument("cross_scan: one sample's map may have at most 2^31 elements.");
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

// A GPU's thread loads two channels at once.
at::Tensor scan_with_one_more_channel(const CrossScan& in) {
  const int64_t channels = in.u.size(3);
  const auto of_map = [](const at::Tensor& x) { return at::constant_pad_nd(x, {0, 1}); };
  const auto of_routes = [&](const at::Tensor& x) {
    return of_map(x.unflatten(-1, {kRoutes, channels})).flatten(-2);
  };
  return fused_scan({of_map(in.u), of_map(in.delta), of_routes(in.A.t()).t(), in.B, in.C,
                     of_routes(in.D), of_routes(in.delta_bias)})
      .narrow(3, 0, channels);
}

}  // namespace

at::Tensor fused_scan(const CrossScan& inputs, const std::optional<ScanPlan>& plan) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  if (u.is_cuda() && u.size(3) % 2 != 0) return scan_with_one_more_channel(inputs);
  const auto dtype = at::promote_types(u.scalar_type(), delta.scalar_type());
  const auto fp32 = [](const at::Tensor& x) { return kernels::packed(x.to(at::kFloat)); };
  return FusedScan::apply(kernels::packed(u.to(dtype)), kernels::packed(delta.to(dtype)),
                          A.to(at::kFloat), fp32(B), fp32(C), fp32(D), fp32(bias),
                          plan.value_or(plan_scan(u.sizes(), u.device().type())));
}

void check_against_reference(const std::function<at::Tensor(const CrossScan&)>& scan,
                             c10::Device device, at::ScalarType dtype) {
  const c10::InferenceMode no_inference(false);
  const at::AutoGradMode with_gradients(true);
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const auto random = [&](at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
    return at::randn(shape, generator).to(type);
  };
  // More than one chunk and more than one run of channels, neither of them full.
  const variable_list values{random({2, 5, 7, 40}, dtype),
                             random({4, 2, 5, 7, 40}, dtype),
                             -random({160, 2}).exp(),
                             random({4, 2, 5, 7, 2}),
                             random({4, 2, 5, 7, 2}),
                             random({160}),
                             random({160})};
  const at::Tensor d_y = random({2, 5, 7, 40});
  const auto results = [&](c10::Device on, const auto& function) {
    variable_list in;
    for (const at::Tensor& value : values) in.push_back(value.to(on).detach().requires_grad_());
    const at::Tensor y = function({in[0], in[1], in[2], in[3], in[4], in[5], in[6]});
    variable_list all = torch::autograd::grad({y}, in, {d_y.to(on)});
    all.push_back(y.detach());
    return all;
  };
  const auto expected = results(at::kCPU, cross_scan_reference);
  const auto found = results(device, scan);
  for (size_t index = 0; index < expected.size(); ++index) {
    const at::Tensor reference = expected[index].to(at::kFloat);
    const double tolerance = expected[index].scalar_type() == at::kFloat ? 1e-4 : 2e-2;
    const auto error = (found[index].cpu() - reference).abs().max().item<double>();
    if (error <= tolerance * reference.abs().max().item<double>()) continue;
    throw std::runtime_error(fmt::format(
        "the scan kernel disagrees with its reference on {} in {} (result {} is off by {:.3g}). "
        "Please report this, with the GPU and the CUDA version.",
        device.str(), c10::toString(dtype), index, error));
  }
}

void check_kernel_once(c10::Device device, at::ScalarType dtype) {
  static std::mutex mutex;
  static std::set<std::pair<c10::DeviceIndex, at::ScalarType>> checked;
  if (!device.is_cuda()) return;
  const std::scoped_lock lock(mutex);
  if (checked.contains({device.index(), dtype})) return;
  // On a thread of its own, so that activation checkpointing does not count the tensors that it
  // saves.
  std::async(std::launch::async, [=] {
    const c10::DeviceGuard on_device(device);
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    check_against_reference([](const CrossScan& in) { return fused_scan(in); }, device, dtype);
  }).get();
  checked.emplace(device.index(), dtype);
}

}  // namespace detail

at::Tensor cross_scan(const CrossScan& inputs) {
  detail::check_shapes(inputs);
  const at::Tensor& u = inputs.u;
  const auto dtype = at::promote_types(u.scalar_type(), inputs.delta.scalar_type());
  if (dtype == at::kDouble || !(u.is_cpu() || u.is_cuda())) return cross_scan_reference(inputs);
  detail::check_kernel_once(u.device(), at::isFloatingType(dtype) ? dtype : at::kFloat);
  if (at::isFloatingType(dtype)) return detail::fused_scan(inputs);
  CrossScan in_floats = inputs;
  in_floats.u = u.to(at::kFloat);
  return detail::fused_scan(in_floats);
}

}  // namespace lockstep::models
