#include "products.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/autograd.h>

namespace lockstep::nn::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool onednn_has(const char* question) {
  const auto ask = c10::Dispatcher::singleton().findOp({question, ""});
  return ask && ask->typed<bool()>().call();
}

bool is_amd_with_avx512() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// On the first processors with AVX-512, oneDNN takes bf16 but emulates it, at a third of fp32's
// speed.
bool emulates_bf16() {
#ifdef __x86_64__
  return !__builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool computes_in_fp32(c10::Device device, at::ScalarType dtype) {
  if (!device.is_cpu() || (dtype != at::kBFloat16 && dtype != at::kHalf)) return false;
  static const bool has_bf16 = onednn_has("mkldnn::_is_mkldnn_bf16_supported") && !emulates_bf16();
  static const bool has_fp16 = onednn_has("mkldnn::_is_mkldnn_fp16_supported");
  return !(dtype == at::kHalf ? has_fp16 : has_bf16);
}

// LibTorch offers oneDNN's fp32 product only as a linear layer. That takes `b` either way round,
// but copies an `a` that is transposed, as it is for a weight's gradient.
at::Tensor multiply_in_onednn(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const bool transpose_copies_less =
      a.stride(1) != 1 && b.numel() + (a.size(0) * b.size(1)) < a.numel();
  if (transpose_copies_less && !bias.defined())
    return multiply_in_onednn(b.t(), a.t(), {}).t().contiguous();
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const at::Tensor weight = b.is_non_overlapping_and_dense() ? b.t() : b.t().contiguous();
  std::vector<c10::IValue> stack{a,
                                 weight,
                                 bias.defined() ? c10::IValue(bias) : c10::IValue(),
                                 "none",
                                 c10::List<std::optional<at::Scalar>>(),
                                 ""};
  linear.callBoxed(stack);
  return stack[0].toTensor();
}

Library library_of(const at::Tensor& a, const at::Tensor& b) {
  const Library library =
      library_for(a.device(), a.scalar_type(), a.size(-2), a.size(-1), b.size(-1));
  return library == Library::onednn && a.dim() > 2 ? Library::libtorch : library;
}

// cuBLAS does that from compute capability 8.0 on, which is what this hook asks for. A loss scaler
// relies on fp16 to overflow, so that is left alone.
bool widens_as_it_writes(const at::Tensor& target, const at::Tensor& a) {
  return a.is_cuda() && a.scalar_type() == at::kBFloat16 && target.scalar_type() == at::kFloat &&
         a.numel() > 0 && at::detail::getCUDAHooks().supportsBFloat16ConvolutionWithCuDNNv8();
}

// cuBLAS gives each tile of a batch's results one block, however deep the product is. A few thin
// results, such as the gradients of the scan's projection, would leave nearly all of a GPU idle.
// This is the number of equal pieces to cut the depth into, so that they can be products of their
// own.
int64_t pieces_of_depth(const at::Tensor& a, const at::Tensor& b) {
  constexpr int64_t kTile = 64;
  constexpr int64_t kBlocksWanted = 1056;
  constexpr int64_t kLeastDepth = 1024;
  if (!a.is_cuda() || a.size(2) < 4 * kLeastDepth) return 1;
  const int64_t tiles = a.size(0) * ((a.size(1) / kTile) + 1) * ((b.size(2) / kTile) + 1);
  int64_t pieces = std::clamp<int64_t>(kBlocksWanted / tiles, 1, a.size(2) / kLeastDepth);
  while (a.size(2) % pieces != 0) --pieces;
  return pieces;
}

at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? tensor.to(dtype) : tensor;
}

at::ScalarType compute_dtype(const at::Tensor& x) {
  const c10::DeviceType type = x.device().type();
  const bool casts = (x.is_cpu() || x.is_cuda()) && at::autocast::is_autocast_enabled(type) &&
                     x.is_floating_point() && x.scalar_type() != at::kDouble;
  return casts ? at::autocast::get_autocast_dtype(type) : x.scalar_type();
}

struct LinearNode : torch::autograd::Function<LinearNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const LinearShortcuts* shortcuts) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const bool is_cast = shortcuts->cast_weight.defined();
    context->save_for_backward(
        {weight.requires_grad() ? rows : at::Tensor(), weight, shortcuts->cast_weight});
    if (shortcuts->gradient_place != nullptr) {
      // Hooks on saved tensors give back another tensor, by which the parameter could not be found.
      context->saved_data["parameter"] = weight;
      context->saved_data["place"] = std::bit_cast<int64_t>(shortcuts->gradient_place);
    }
    context->saved_data["bias"] = bias ? c10::IValue(bias->scalar_type()) : c10::IValue();
    return product(rows, (is_cast ? shortcuts->cast_weight : weight).t(),
                   is_cast ? shortcuts->cast_bias : bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const auto [rows, weight, cast_weight] = std::tie(saved[0], saved[1], saved[2]);
    const at::Tensor& of_output = gradients[0];
    const bool needs_graph = at::GradMode::is_enabled();
    variable_list result(4);
    if (context->needs_input_grad(0)) {
      result[0] = needs_graph ? of_output.mm(weight.to(of_output.scalar_type()))
                              : product(of_output, cast_weight.defined() ? cast_weight : weight);
    }
    if (context->needs_input_grad(1)) {
      if (!needs_graph && context->saved_data.count("place") > 0) {
        const auto place = std::bit_cast<decltype(LinearShortcuts::gradient_place)>(
            context->saved_data["place"].toInt());
        result[1] = place(context->saved_data["parameter"].toTensor());
      }
      if (!result[1].defined() && !needs_graph && widens_as_it_writes(weight, of_output))
        result[1] = weight.new_empty(weight.sizes());
      if (result[1].defined()) {
        product_into(result[1], of_output.t(), rows);
      } else {
        result[1] = needs_graph ? of_output.t().mm(rows) : product(of_output.t(), rows);
      }
    }
    if (const c10::IValue& dtype = context->saved_data["bias"];
        !dtype.isNone() && context->needs_input_grad(2)) {
      // A GPU widens while it sums, and the CPU would first make a copy.
      result[2] =
          of_output.is_cuda() ? of_output.sum(0, false, dtype.toScalarType()) : of_output.sum(0);
    }
    return result;
  }
};

struct ConvolutionInFp32 : torch::autograd::Function<ConvolutionInFp32> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, int64_t stride, int64_t padding,
                            int64_t groups) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    context->save_for_backward({x, weight});
    context->saved_data["options"] = std::tuple(stride, padding, groups, bias.has_value());
    return at::conv2d(x.to(at::kFloat), weight.to(at::kFloat),
                      cast(bias.value_or(at::Tensor()), at::kFloat), stride, padding, 1, groups)
        .to(x.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const auto [stride, padding, groups, has_bias] =
        context->saved_data["options"].to<std::tuple<int64_t, int64_t, int64_t, bool>>();
    const auto [d_x, d_weight, d_bias] = at::convolution_backward(
        gradients[0].to(at::kFloat), saved[0].to(at::kFloat), saved[1].to(at::kFloat),
        saved[1].size(0), {stride, stride}, {padding, padding}, {1, 1}, false, {0, 0}, groups,
        {context->needs_input_grad(0), context->needs_input_grad(1),
         has_bias && context->needs_input_grad(2)});
    return {d_x, d_weight, has_bias ? d_bias : at::Tensor(), {}, {}, {}};
  }
};

// With few pixels, oneDNN spends most of its time on reordering the filters and their gradient.
// Filters that lie channels-last are a matrix already, so it is the pixels that are copied here.
at::Tensor convolve_as_product(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias, int64_t stride, int64_t padding) {
  const at::Tensor map =
      at::constant_pad_nd(x.permute({0, 2, 3, 1}), {0, 0, padding, padding, padding, padding});
  const at::Tensor places = at::arange(map.size(0) * map.size(1) * map.size(2))
                                .view(map.sizes().slice(0, 3))
                                .unfold(1, weight.size(2), stride)
                                .unfold(2, weight.size(3), stride);
  const at::Tensor patches = map.flatten(0, 2).index_select(0, places.flatten());
  return detail::linear(patches.view({places.size(0), places.size(1), places.size(2), -1}),
                        weight.permute({0, 2, 3, 1}).flatten(1), bias)
      .permute({0, 3, 1, 2});
}

bool has_few_pixels(const at::Tensor& x, const at::Tensor& weight, int64_t stride,
                    int64_t padding) {
  if (!x.is_cpu() || !weight.is_cpu() || x.dim() != 4 || x.size(1) != weight.size(1) ||
      x.numel() == 0 || weight.numel() < 1 << 18 ||
      !weight.is_contiguous(at::MemoryFormat::ChannelsLast))
    return false;
  const int64_t height = x.size(2) + (2 * padding) - weight.size(2);
  const int64_t width = x.size(3) + (2 * padding) - weight.size(3);
  return std::min(height, width) >= 0 &&
         x.size(0) * ((height / stride) + 1) * ((width / stride) + 1) <= weight.size(0);
}

}  // namespace

Library library_for(c10::Device device, at::ScalarType dtype, int64_t m, int64_t k, int64_t n) {
  if (computes_in_fp32(device, dtype)) return Library::in_fp32;
  static const bool mkl_is_slow = at::hasMKL() && at::hasMKLDNN() && is_amd_with_avx512();
  // A small or thin product does not pay for oneDNN's setting up and repacking.
  const bool is_large = std::min({m, k, n}) >= 32 && m * k * n >= int64_t{1} << 22;
  const bool takes_onednn = device.is_cpu() && dtype == at::kFloat && mkl_is_slow &&
                            at::globalContext().userEnabledMkldnn();
  return takes_onednn && is_large ? Library::onednn : Library::libtorch;
}

at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                   std::optional<Library> library) {
  if (!library) library = library_of(a, b);
  if (library == Library::onednn) return multiply_in_onednn(a, b, bias);
  if (library == Library::in_fp32)
    return product(a.to(at::kFloat), b.to(at::kFloat), cast(bias, at::kFloat)).to(a.scalar_type());
  if (a.dim() > 2) return at::bmm(a, b);
  return bias.defined() ? at::addmm(bias, a, b) : at::mm(a, b);
}

void product_into(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b, bool adds) {
  if (!adds && widens_as_it_writes(target, a)) {
    at::Tensor out = target;
    a.dim() > 2 ? at::bmm_out(out, a, b, at::kFloat) : at::mm_out(out, a, b, at::kFloat);
    return;
  }
  // A CPU's vectors lie along the result's rows, and a narrow result would leave them half empty.
  if (a.is_cpu() && a.dim() > 2 && b.size(2) < 16 && b.size(2) < a.size(1))
    return product_into(target.mT(), b.mT(), a.mT(), adds);
  // On the CPU, a batch that is a view would go through a slow loop.
  const bool fits = target.scalar_type() == a.scalar_type() && (a.dim() == 2 || a.is_cuda());
  if (!fits || library_of(a, b) != Library::libtorch) {
    adds ? target.add_(product(a, b)) : target.copy_(product(a, b));
  } else {
    a.dim() > 2 ? target.baddbmm_(a, b, adds ? 1 : 0) : target.addmm_(a, b, adds ? 1 : 0);
  }
}

void deep_product_into(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b) {
  const int64_t pieces = pieces_of_depth(a, b);
  if (pieces == 1) return product_into(target, a, b);
  const auto in_pieces = [&](const at::Tensor& x) {
    return x.unflatten(1, {pieces, -1}).flatten(0, 1);
  };
  const at::Tensor parts = a.new_empty({a.size(0), pieces, a.size(1), b.size(2)}, at::kFloat);
  product_into(parts.flatten(0, 1), in_pieces(a.mT()).mT(), in_pieces(b));
  at::Tensor out = target;
  target.dtype() == at::kFloat ? at::sum_out(out, parts, 1) : target.copy_(parts.sum(1));
}

at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() != at::kBFloat16) return product(a, b).to(at::toOpMathType(a.scalar_type()));
  at::Tensor result = a.new_empty({a.size(0), b.size(1)}, at::kFloat);
  widens_as_it_writes(result, a) ? product_into(result, a, b)
                                 : product_into(result, a.to(at::kFloat), b.to(at::kFloat));
  return result;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  const LinearShortcuts& shortcuts) {
  const at::ScalarType dtype = compute_dtype(x);
  // at::linear has the better message for operands that do not fit.
  const bool fits = x.dim() >= 2 && x.layout() == at::kStrided && x.size(-1) == weight.size(1) &&
                    x.size(-1) > 0 && x.device() == weight.device() &&
                    compute_dtype(weight) == dtype && at::isFloatingType(dtype);
  if (!fits || (shortcuts.gradient_place == nullptr &&
                library_for(x.device(), dtype, x.numel() / x.size(-1), x.size(-1),
                            weight.size(0)) == Library::libtorch)) {
    return at::linear(x, weight, bias);
  }
  const bool is_cast = shortcuts.cast_weight.defined();
  const at::Tensor own_bias = is_cast ? bias : cast(bias, dtype);
  const at::Tensor y =
      LinearNode::apply(x.to(dtype).flatten(0, -2), is_cast ? weight : weight.to(dtype),
                        bias.defined() ? std::optional(own_bias) : std::nullopt, &shortcuts);
  return x.dim() == 2 ? y : y.unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

at::Tensor conv2d(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                  int64_t stride, int64_t padding, int64_t groups) {
  if (groups == 1 && has_few_pixels(x, weight, stride, padding))
    return convolve_as_product(x, weight, bias, stride, padding);
  const at::ScalarType dtype = compute_dtype(x);
  if (!computes_in_fp32(x.device(), dtype) || compute_dtype(weight) != dtype || x.dim() != 4)
    return at::conv2d(x, weight, bias, stride, padding, 1, groups);
  return ConvolutionInFp32::apply(x.to(dtype), weight.to(dtype),
                                  bias.defined() ? std::optional(bias.to(dtype)) : std::nullopt,
                                  stride, padding, groups);
}

}  // namespace lockstep::nn::detail
