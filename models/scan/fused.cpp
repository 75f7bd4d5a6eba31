#include "fused.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/autograd.h>

namespace lockstep::models {
namespace scan {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The tensors behind a `Problem`. Those that a pass does not use are undefined.
struct Arrays {
  at::Tensor u, delta, A, B, C, D, bias, saved;
  at::Tensor y = {}, d_y = {}, d_u = {}, d_delta = {}, d_A = {}, d_B = {}, d_C = {}, d_D = {};
  at::Tensor d_bias = {}, carry = {};

  template <class T>
  Problem<T> problem() const {
    const auto size = [](const at::Tensor& of, int dim) { return static_cast<int>(of.size(dim)); };
    const auto large = [](const at::Tensor& x) { return x.defined() ? x.data_ptr<T>() : nullptr; };
    const auto fp32 = [](const at::Tensor& x) {
      return x.defined() ? x.data_ptr<float>() : nullptr;
    };
    return {size(u, 0),   size(u, 1), size(u, 2), size(u, 3),   size(B, 4),     large(u),
            large(delta), fp32(A),    fp32(B),    fp32(C),      fp32(D),        fp32(bias),
            fp32(saved),  fp32(y),    fp32(d_y),  fp32(d_u),    large(d_delta), fp32(d_A),
            fp32(d_B),    fp32(d_C),  fp32(d_D),  fp32(d_bias), fp32(carry)};
  }
};

// at::parallel_for is a macro over OpenMP, and would run on one thread unless we were compiled with
// the same OpenMP as LibTorch. TensorIterator's loop is compiled into LibTorch.
void in_parallel(int64_t tasks, const std::function<void(int64_t)>& work) {
  const at::Tensor indices = at::arange(tasks);
  at::TensorIteratorConfig().add_const_input(indices).build().for_each(
      [&](char** data, const int64_t* strides, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          work(*reinterpret_cast<const int64_t*>(data[0] + (i * strides[0])));
        }
      },
      /*grain_size=*/1);
}

// Threads take whole samples, or where there are too few, runs of a sample's channels.
int64_t runs_per_sample(const at::Tensor& u, const Grid* grid) {
  if (grid != nullptr || u.size(0) == 0) return 1;
  return std::min((at::get_num_threads() + u.size(0) - 1) / u.size(0), (u.size(3) + 15) / 16);
}

void run(Pass pass, const Arrays& arrays, const Grid* grid) {
  const at::Tensor& u = arrays.u;
  if (u.numel() == 0) return;
  if (grid != nullptr) {
    const c10::DeviceGuard guard(u.device());
    if (u.scalar_type() == at::kHalf) return grid->fp16(pass, arrays.problem<c10::Half>());
    if (u.scalar_type() == at::kBFloat16) return grid->bf16(pass, arrays.problem<c10::BFloat16>());
    return grid->fp32(pass, arrays.problem<float>());
  }
  const Problem<float> whole = arrays.problem<float>();
  const int64_t runs = runs_per_sample(u, grid);
  const auto boundary = [&](int64_t run) {
    return static_cast<int>(
        std::min<int64_t>((whole.channels + 15) / 16 * run / runs * 16, whole.channels));
  };
  in_parallel(whole.batch * runs, [&](int64_t task) {
    const int64_t run = task % runs;
    Problem<float> problem = whole;
    if (pass == Pass::backward) {
      // These are sums over the channels, so each run has a copy to itself.
      problem.d_B += run * arrays.B.numel();
      problem.d_C += run * arrays.B.numel();
    }
    run_on_cpu(pass, problem, static_cast<int>(task / runs), boundary(run), boundary(run + 1));
  });
}

// The kernel's gradients have no graph, so `create_graph` goes through the reference.
variable_list differentiable_backward(const variable_list& saved, const at::Tensor& of_output) {
  constexpr size_t kInputs = 7;
  variable_list in;
  // The aliases keep the inputs apart, even if one was computed from another.
  for (size_t index = 0; index < kInputs; ++index) {
    const at::Tensor& input = saved[index];
    in.push_back(input.requires_grad() ? input.alias() : input.detach().requires_grad_());
  }
  const at::Tensor A = in[2].transpose(1, 2).flatten(0, 1);
  const at::Tensor y = cross_scan_reference({in[0], in[1], A, in[3], in[4], in[5], in[6]});
  variable_list result = torch::autograd::grad({y}, in, {of_output}, true, /*create_graph=*/true);
  result.emplace_back();
  return result;
}

struct FusedScan : torch::autograd::Function<FusedScan> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& u, const at::Tensor& delta,
                            const at::Tensor& A, const at::Tensor& B, const at::Tensor& C,
                            const at::Tensor& D, const at::Tensor& bias, const Grid* grid) {
    const int64_t segments = ((u.size(1) * u.size(2)) + kSegment - 1) / kSegment;
    Arrays arrays{
        u, delta, A,    B,
        C, D,     bias, A.new_empty({kRoutes, u.size(0), segments - 1, A.size(1), A.size(2)})};
    arrays.y = A.new_zeros(u.sizes());
    run(Pass::forward, arrays, grid);
    context->save_for_backward({u, delta, A, B, C, D, bias, arrays.saved});
    context->saved_data["grid"] = std::bit_cast<int64_t>(grid);
    return arrays.y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list in = context->get_saved_variables();
    if (at::GradMode::is_enabled()) return differentiable_backward(in, gradients[0]);
    const auto* grid = std::bit_cast<const Grid*>(context->saved_data["grid"].toInt());
    Arrays a{in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7]};
    const int64_t batch = a.u.size(0);
    a.d_y = gradients[0].contiguous();
    a.d_u = at::zeros_like(a.d_y);
    a.d_delta = at::empty_like(a.delta);
    a.d_A = a.A.new_zeros({kRoutes, batch, a.A.size(1), a.A.size(2)});
    a.carry = at::zeros_like(a.d_A);
    a.d_B = a.B.new_zeros({runs_per_sample(a.u, grid), a.B.numel()});
    a.d_C = at::zeros_like(a.d_B);
    a.d_D = a.D.new_empty({kRoutes, batch, a.u.size(3)});
    a.d_bias = at::empty_like(a.d_D);
    run(Pass::backward, a, grid);
    return {a.d_u.to(a.u.scalar_type()),
            a.d_delta,
            a.d_A.sum(1),
            a.d_B.sum(0).view_as(a.B),
            a.d_C.sum(0).view_as(a.C),
            a.d_D.sum(1).flatten(),
            a.d_bias.sum(1).flatten(),
            {}};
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

}  // namespace

at::Tensor fused(const CrossScan& inputs, const Grid* grid) {
  const auto& [u, delta, A, B, C, D, bias] = inputs;
  const auto dtype =
      grid != nullptr ? at::promote_types(u.scalar_type(), delta.scalar_type()) : at::kFloat;
  const auto fp32 = [](const at::Tensor& x) { return x.to(at::kFloat).contiguous(); };
  return FusedScan::apply(u.to(dtype).contiguous(), delta.to(dtype).contiguous(),
                          fp32(A.unflatten(0, {kRoutes, -1}).transpose(1, 2)), fp32(B), fp32(C),
                          fp32(D), fp32(bias), grid);
}

void check_against_reference(const Grid& grid, c10::Device device, at::ScalarType dtype) {
  const c10::InferenceMode no_inference(false);
  const at::AutoGradMode with_gradients(true);
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const auto random = [&](at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
    return at::randn(shape, generator).to(type);
  };
  // More than one segment and more than one warp, neither of them full.
  const variable_list values{random({2, 5, 7, 40}, dtype),
                             random({4, 2, 5, 7, 40}, dtype),
                             -random({160, 2}).exp(),
                             random({4, 2, 5, 7, 2}),
                             random({4, 2, 5, 7, 2}),
                             random({160}),
                             random({160})};
  const at::Tensor d_y = random({2, 5, 7, 40});
  const auto results = [&](c10::Device on, const auto& scan) {
    variable_list in;
    for (const at::Tensor& value : values) in.push_back(value.to(on).detach().requires_grad_());
    const at::Tensor y = scan({in[0], in[1], in[2], in[3], in[4], in[5], in[6]});
    variable_list all = torch::autograd::grad({y}, in, {d_y.to(on)});
    all.push_back(y.detach());
    return all;
  };
  const auto expected = results(at::kCPU, cross_scan_reference);
  const auto found = results(device, [&](const CrossScan& in) { return fused(in, &grid); });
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

}  // namespace scan

at::Tensor cross_scan(const CrossScan& inputs) {
  scan::check_shapes(inputs);
  const at::Tensor& u = inputs.u;
  const auto dtype = at::promote_types(u.scalar_type(), inputs.delta.scalar_type());
  if (dtype == at::kDouble || !(u.is_cpu() || u.is_cuda())) return cross_scan_reference(inputs);
  if (u.is_cpu()) return scan::fused(inputs, nullptr);

  static constexpr scan::Grid kGpu{scan::run_on_gpu, scan::run_on_gpu, scan::run_on_gpu};
  static std::mutex mutex;
  static std::set<std::pair<c10::DeviceIndex, at::ScalarType>> checked;
  if (const std::scoped_lock lock(mutex); !checked.contains({u.device().index(), dtype})) {
    scan::check_against_reference(kGpu, u.device(), dtype);
    checked.emplace(u.device().index(), dtype);
  }
  return scan::fused(inputs, &kGpu);
}

}  // namespace lockstep::models
