#include <lockstep/ops/fused.h>
#include <lockstep/ops/fused/autograd.h>
#include <lockstep/ops/fused/first_use.h>
#include <lockstep/ops/kernels/launch.h>

namespace lockstep::models::detail {
namespace {

template <class P>
P conv_problem(const at::Tensor& map, const at::Tensor& rows) {
  P problem;
  const int64_t strips = map.is_cpu() ? 1 : kernels::divide_up(map.size(2), kernels::kStrip);
  const int64_t count = map.is_cpu() ? rows.size(0) : map.size(0) * map.size(1);
  // Backward has a thread for two channels, and each of its tasks writes ten sums for a channel.
  kernels::plan_rows(problem, count, map.size(3), map.device(),
                     kernels::rows_for_waves(map.device(), /*waves=*/2, count,
                                             strips * map.size(3) / 2, /*least=*/7));
  problem.tasks *= strips;
  problem.height = static_cast<int>(map.size(1));
  problem.width = static_cast<int>(map.size(2));
  problem.x_stride = rows.stride(0);
  return problem;
}

at::Tensor run_convolution(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                           bool is_transposed) {
  const at::Tensor rows = kernels::as_rows(x);
  const at::Tensor y = x.new_empty(x.sizes());
  auto problem = conv_problem<kernels::ConvForward>(x, rows);
  problem.is_transposed = is_transposed;
  problem.arrays = {kernels::input(rows), kernels::input(weight), kernels::input(bias),
                    kernels::output(y)};
  kernels::launch(problem, x.device());
  return y;
}

struct ConvSilu : torch::autograd::Function<ConvSilu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias) {
    const at::Tensor given_bias = bias.value_or(at::Tensor());
    context->save_for_backward({x, weight, given_bias});
    return run_convolution(x, kernels::packed_floats(weight), kernels::packed_floats(given_bias),
                           false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    if (at::GradMode::is_enabled())
      return backward_of_plain(saved, gradients[0], [](const variable_list& in) {
        return plain_conv_silu(in[0], in[1], in[2]);
      });
    const at::Tensor& x = saved[0];
    const at::Tensor rows = kernels::as_rows(x);
    const at::Tensor weight = kernels::packed_floats(saved[1]);
    const at::Tensor bias = kernels::packed_floats(saved[2]);
    const at::Tensor d_y = kernels::packed(gradients[0]);
    auto problem = conv_problem<kernels::ConvBackward>(x, rows);
    const int64_t channels = problem.channels;
    const at::Tensor d_conv = x.new_empty(x.sizes());
    const at::Tensor parts = weight.new_empty({problem.tasks, 10 * channels});
    problem.arrays = {kernels::input(rows), kernels::input(weight),  kernels::input(bias),
                      kernels::input(d_y),  kernels::output(d_conv), kernels::output(parts)};
    kernels::launch(problem, x.device());
    const variable_list sums = kernels::sum_of_parts(parts).split(9 * channels);
    return {run_convolution(d_conv, weight, {}, true), sums[0].view_as(weight),
            bias.defined() ? sums[1] : at::Tensor()};
  }
};

// The map has two strips and two runs of rows, and the second of each is short.
void check_convolution(const at::Tensor& x, const at::Tensor& bias) {
  check_at_first_use("conv_silu", x.device(), {dtype_code(x), bias.defined()}, [&](auto& random) {
    return std::vector<Trial>{
        {{random.like(x, {2, 5, 6, 40}), random({40, 1, 3, 3}),
          bias.defined() ? random({40}) : bias},
         [](const variable_list& in) -> variable_list {
           return {ConvSilu::apply(in[0], in[1], if_defined(in[2]))};
         },
         [](const variable_list& in) -> variable_list {
           return {plain_conv_silu(in[0].to(at::kFloat), in[1], in[2]).to(in[0].scalar_type())};
         }}};
  });
}

}  // namespace

at::Tensor plain_conv_silu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const auto cast = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(x.scalar_type()) : tensor;
  };
  // Permuting gives LibTorch a channels-last tensor, so nothing is copied either way.
  const at::Tensor y =
      at::conv2d(x.permute({0, 3, 1, 2}), cast(weight), cast(bias), 1, 1, 1, x.size(3));
  return at::silu(y).permute({0, 2, 3, 1});
}

at::Tensor conv_silu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  if (!kernels::has_kernels(x) || x.dim() != 4 || x.numel() == 0 ||
      weight.sizes() != at::IntArrayRef{x.size(3), 1, 3, 3})
    return plain_conv_silu(x, weight, bias);
  check_one_device("conv_silu", {x, weight, bias});
  check_convolution(x, bias);
  return ConvSilu::apply(x, weight, if_defined(bias));
}

}  // namespace lockstep::models::detail
