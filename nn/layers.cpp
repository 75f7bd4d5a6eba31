#include "layers.h"

#include <ATen/OpMathType.h>

#include <lockstep/ops/products.h>

namespace lockstep::nn {

LinearImpl::LinearImpl(int64_t in, int64_t out, const LinearOptions& options) {
  const Init standard = uniform(1 / std::sqrt(in));
  weight = declare("weight", {out, in}, options.init ? options.init : standard);
  if (options.bias) bias = declare("bias", {out}, options.init ? constant(0) : standard);
}

at::Tensor LinearImpl::forward(const at::Tensor& x) {
  return detail::forward_with_bias(*this, x, bias);
}

at::Tensor detail::forward_with_bias(const LinearImpl& layer, const at::Tensor& x,
                                     const at::Tensor& bias) {
  const at::Tensor y = layer.product != nullptr ? layer.product(x, layer.weight, bias)
                                                : linear(x, layer.weight, bias);
  const at::Tensor addend = layer.adapter ? layer.adapter(x) : at::Tensor();
  return addend.defined() ? y + addend : y;
}

LayerNormImpl::LayerNormImpl(int64_t features, double eps)
    : weight(declare("weight", {features}, constant(1))),
      bias(declare("bias", {features}, constant(0))),
      eps_(eps) {}

at::Tensor LayerNormImpl::forward(const at::Tensor& x) {
  // An fp32 input is normalised in fp32, even where the weights are stored in 16 bits.
  const auto dtype = at::promote_types(x.scalar_type(), weight.scalar_type());
  return at::layer_norm(x, weight.sizes(), weight.to(dtype), bias.to(dtype), eps_);
}

Conv2dImpl::Conv2dImpl(int64_t in, int64_t out, Conv2dOptions options)
    : options_(std::move(options)) {
  const int64_t kernel = options_.kernel;
  const Init standard = uniform(1 / std::sqrt(in / options_.groups * kernel * kernel));
  weight = declare("weight", {out, in / options_.groups, kernel, kernel},
                   options_.init ? options_.init : standard, options_.layout);
  if (options_.bias) bias = declare("bias", {out}, standard);
}

at::Tensor Conv2dImpl::forward(const at::Tensor& x) {
  return detail::conv2d(x, weight, bias, options_.stride, options_.padding, options_.groups);
}

BatchNormImpl::BatchNormImpl(int64_t features, double eps, double momentum)
    : weight(declare("weight", {features}, constant(1))),
      bias(declare("bias", {features}, constant(0))),
      running_mean(register_buffer("running_mean",
                                   at::zeros({features}, at::toOpMathType(weight.scalar_type())))),
      running_var(register_buffer("running_var", at::ones_like(running_mean))),
      num_batches_tracked(register_buffer("num_batches_tracked", at::zeros({}, at::kLong))),
      eps(eps),
      momentum(momentum) {}

at::Tensor BatchNormImpl::forward(const at::Tensor& x) {
  // Alone, a share of one value a channel has no variance, so it borrows the running statistics.
  const bool measures = is_training() && (synchronized || x.numel() > x.size(1));
  if (is_training()) num_batches_tracked += 1;
  const auto dtype = running_mean.scalar_type();
  return at::batch_norm(x, weight.to(dtype), bias.to(dtype), running_mean, running_var, measures,
                        momentum, eps, at::globalContext().userEnabledCuDNN());
}

}  // namespace lockstep::nn
