#include "batch_norm.h"

#include <ATen/OpMathType.h>
#include <torch/autograd.h>

#include <lockstep/core/transform/cuda_batch_norm.h>
#include <lockstep/core/transform/differentiable_sum.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Statistics {
  at::Tensor mean;
  at::Tensor variance;  // biased
  at::Tensor count;
};

// Each rank takes its own mean and variance, which is stable. In double they combine in one sum.
Statistics global_statistics(const SyncedLayer& layer, const at::Tensor& x, at::ScalarType dtype) {
  const int64_t channels = x.size(1);
  const int64_t count = x.numel() / channels;
  const at::Tensor sums = x.new_zeros({3, channels}, at::kDouble);
  if (count > 0) {
    const auto [mean, variance] = at::batch_norm_update_stats(x.to(dtype), {}, {}, 0);
    sums[0].copy_(mean);
    sums[1].copy_(variance).addcmul_(sums[0], sums[0]);
    sums[2].fill_(1);
    sums.mul_(count);
  }
  layer.group.communicator().run({Collective::Kind::all_reduce, sums, sums},
                                 {.label = layer.label});
  const at::Tensor moments = sums / sums[2].clamp_min(1);
  return {moments[0].to(dtype), (moments[1] - moments[0].square()).clamp_min(0).to(dtype),
          sums[2][0].to(dtype)};
}

// The host does not know the count, so a batch too small to measure is left out by arithmetic.
void update_running(const NormArguments& norm, const Statistics& batch) {
  if (!norm.running_mean.defined()) return;
  const at::ScalarType dtype = norm.running_mean.scalar_type();
  const at::Tensor counts = batch.count > 1;
  const at::Tensor weight = counts.to(dtype) * norm.momentum;
  const at::Tensor unbiased = batch.variance * batch.count / (batch.count - 1).clamp_min(1);
  norm.running_mean.variable_data().lerp_(batch.mean.to(dtype), weight);
  norm.running_var.variable_data().lerp_(unbiased.to(dtype), weight);
  if (norm.num_batches_tracked.defined()) norm.num_batches_tracked.add_(counts);
}

std::vector<int64_t> per_channel_shape(const at::Tensor& x) {
  std::vector<int64_t> shape(x.dim() - 1, 1);
  shape[0] = -1;
  return shape;
}

// The same gradients as those of `SyncBatchNorm::backward`, from operators that have derivatives of
// their own. It is slower, and serves `create_graph`.
variable_list differentiable_backward(const SyncedLayer& layer, const at::Tensor& input,
                                      const at::Tensor& weight, const at::Tensor& count,
                                      const at::Tensor& of_output, double eps) {
  const std::vector<int64_t> shape = per_channel_shape(input);
  const auto own_sum = [&](const at::Tensor& values) {
    return values.transpose(0, 1).flatten(1).sum(1);
  };
  const auto mean = [&](const at::Tensor& sum) {
    const at::Tensor total = differentiable_sum(layer.group, sum, layer.label + ", backward");
    return (total / count.clamp_min(1)).view(shape);
  };
  const at::Tensor x = input.to(weight.scalar_type());
  const at::Tensor dy = of_output.to(weight.scalar_type());
  const at::Tensor centered = x - mean(own_sum(x));
  const at::Tensor inverse_std = (mean(own_sum(centered.square())) + eps).rsqrt();
  const at::Tensor normalized = centered * inverse_std;
  const at::Tensor of_weight = own_sum(dy * normalized);
  const at::Tensor of_bias = own_sum(dy);
  const at::Tensor shifted = dy - mean(of_bias);
  const at::Tensor of_x =
      weight.view(shape) * inverse_std * (shifted - normalized * mean(of_weight));
  return {of_x.to(input.scalar_type()), of_weight, of_bias, {}, {}};
}

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, const NormArguments* norm,
                            const c10::intrusive_ptr<SyncedLayer>& layer) {
    context->saved_data["layer"] = c10::IValue::make_capsule(layer);
    context->saved_data["eps"] = norm->eps;
    keep_with_node(*context, layer->coordinator->expect_collectives());
    if (has_cuda_batch_norm(weight, *norm)) {
      const auto [y, mean, inverse_std, count] = cuda_batch_norm(*layer, x, weight, bias, *norm);
      context->save_for_backward({x, weight, mean, inverse_std, count});
      context->saved_data["on_cuda"] = true;
      return y;
    }
    const Statistics batch = global_statistics(*layer, x, weight.scalar_type());
    update_running(*norm, batch);
    context->save_for_backward({x, weight, batch.mean, batch.variance, batch.count});
    if (x.numel() == 0) return x.clone();
    return std::get<0>(
        at::native_batch_norm(x, weight, bias, batch.mean, batch.variance, false, 0, norm->eps));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [x, weight, mean, variance, count] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
    const auto& layer = static_cast<SyncedLayer&>(*context->saved_data["layer"].toCapsule());
    const double eps = context->saved_data["eps"].toDouble();
    if (at::GradMode::is_enabled()) {
      return differentiable_backward(layer, x, weight, count, gradients[0], eps);
    }
    const PlainOperators plain;
    if (context->saved_data.count("on_cuda") > 0) {
      const auto [of_x, of_weight, of_bias] =
          cuda_batch_norm_backward(layer, gradients[0], x, weight, {{}, saved[2], saved[3], count});
      return {of_x, of_weight, of_bias, {}, {}};
    }
    const at::Tensor inverse_std = (variance + eps).rsqrt();

    // Σ dy·x̂ and Σ dy are this rank's gradients of the weight and the bias. The input's needs them
    // over all ranks.
    at::Tensor own = weight.new_zeros({2, weight.size(0)});
    if (x.numel() > 0) {
      const auto [none, of_weight, of_bias] = at::native_batch_norm_backward(
          gradients[0], x, weight, {}, {}, mean, inverse_std, true, eps, {false, true, true});
      own = at::stack({of_weight, of_bias});
    }
    const at::Tensor means = own.clone();
    layer.coordinator->all_reduce(means, layer.label + ", backward");
    means.div_(count.clamp_min(1));

    const std::vector<int64_t> per_channel = per_channel_shape(x);
    const at::Tensor gain = weight * inverse_std;
    const at::Tensor slope = -gain * inverse_std * means[0];
    const at::Tensor of_x = (x - mean.view(per_channel))
                                .mul_(slope.view(per_channel))
                                .sub_((gain * means[1]).view(per_channel))
                                .addcmul_(gradients[0], gain.view(per_channel));
    return {of_x.to(x.scalar_type()), own[0], own[1], {}, {}};
  }
};

}  // namespace

at::Tensor sync_batch_norm(const c10::intrusive_ptr<SyncedLayer>& layer, const at::Tensor& x,
                           const NormArguments& arguments) {
  const at::Tensor& known =
      arguments.running_mean.defined() ? arguments.running_mean : arguments.weight;
  if (x.dim() < 2 || x.size(1) != known.numel()) {
    throw std::invalid_argument(c10::str(layer->label, " has ", known.numel(),
                                         " channels, but its input is ", x.sizes(), "."));
  }
  // A rank that is alone has the whole batch, and LibTorch's own operator is faster.
  if (layer->group.size() == 1 && x.numel() > x.size(1)) {
    const auto like_known = [&](const at::Tensor& given) {
      return given.defined() ? given.to(known.scalar_type()) : given;
    };
    if (arguments.num_batches_tracked.defined()) arguments.num_batches_tracked.add_(1);
    return at::native::batch_norm(x, like_known(arguments.weight), like_known(arguments.bias),
                                  arguments.running_mean, arguments.running_var, true,
                                  arguments.momentum, arguments.eps,
                                  at::globalContext().userEnabledCuDNN());
  }
  const at::ScalarType dtype = at::toOpMathType(known.scalar_type());
  const auto or_else = [&](const at::Tensor& given, double value) {
    return given.defined() ? given.to(dtype) : x.new_full({x.size(1)}, value, dtype);
  };
  return SyncBatchNorm::apply(x, or_else(arguments.weight, 1), or_else(arguments.bias, 0),
                              &arguments, layer);
}

}  // namespace lockstep::detail
