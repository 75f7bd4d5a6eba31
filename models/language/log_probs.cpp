#include "log_probs.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

#include <lockstep/ops/fused.h>
#include <lockstep/ops/products.h>

namespace lockstep::models {
namespace {

using detail::shifted_exp;
using nn::detail::product;
using nn::detail::wide_product;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// For a chunk of the vocabulary: a column for each row, and whether that is its label's.
std::pair<at::Tensor, at::Tensor> label_columns(const at::Tensor& labels, int64_t first,
                                                int64_t size) {
  const at::Tensor places = (labels - first).unsqueeze(1);
  const at::Tensor columns = places.clamp(0, size - 1);
  return {columns, columns == places};
}

// The chunks cut the vocabulary and not the rows. That way the weight is read once, and each chunk
// of its gradient is written once.
//
// With respect to its row, the slope of a log-probability is the label's weights less their mean
// under the softmax. If only that is wanted, as under LoRA, forward keeps a running mean as flash
// attention does, and backward need not compute the logits again. The label is left out of that
// mean and of the sum. Once it is likely, the slope would otherwise be the small difference of two
// large numbers, of which one has been rounded.
struct LogProbs : torch::autograd::Function<LogProbs> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& labels, int64_t width,
                            bool keeps_slope) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto wide = at::toOpMathType(hidden.scalar_type());
    // It is finite, since a chunk may hold nothing but the label.
    at::Tensor largest =
        hidden.new_full({hidden.size(0), 1}, std::numeric_limits<float>::lowest(), wide);
    at::Tensor chosen = at::zeros_like(largest);
    const at::Tensor others = at::zeros_like(largest);
    const at::Tensor mean = keeps_slope ? at::zeros_like(hidden, wide) : at::Tensor();
    for (int64_t first = 0; first < weight.size(0); first += width) {
      const at::Tensor rows = weight.slice(0, first, first + width);
      const at::Tensor logits = wide_product(hidden, rows.t());
      const auto [column, is_here] = label_columns(labels, first, rows.size(0));
      const at::Tensor at_label = logits.gather(1, column);
      chosen = at::where(is_here, at_label, chosen);
      logits.scatter_(1, column, at_label.masked_fill(is_here, -INFINITY));
      const at::Tensor before = std::exchange(largest, at::maximum(largest, logits.amax(1, true)));
      const at::Tensor rescale = before.sub_(largest).exp_();
      const auto [weights, sums] = shifted_exp(logits, largest, {}, hidden.scalar_type());
      others.mul_(rescale).add_(sums);
      if (keeps_slope) mean.mul_(rescale).add_(product(weights, rows));
    }
    const at::Tensor normalizer = at::logaddexp(chosen, others.log() + largest);
    if (keeps_slope) {
      const at::Tensor slope = (others * weight.index_select(0, labels)).sub_(mean);
      context->save_for_backward(
          {slope.mul_((largest - normalizer).exp_()).to(hidden.scalar_type())});
    } else {
      context->save_for_backward({hidden, weight, labels, normalizer});
    }
    context->saved_data["width"] = width;
    return (chosen - normalizer).squeeze(1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    if (saved.size() == 1) return {saved[0] * gradients[0].unsqueeze(1), {}, {}, {}, {}};
    const auto [hidden, weight, labels, normalizer] =
        std::tie(saved[0], saved[1], saved[2], saved[3]);
    const int64_t width = context->saved_data["width"].toInt();
    const at::Tensor against = -gradients[0].unsqueeze(1);
    const at::Tensor d_hidden = at::zeros_like(hidden, normalizer.scalar_type());
    const at::Tensor d_weight =
        context->needs_input_grad(1) ? at::empty_like(weight) : at::Tensor();
    for (int64_t first = 0; first < weight.size(0); first += width) {
      const at::Tensor rows = weight.slice(0, first, first + width);
      const auto [column, is_here] = label_columns(labels, first, rows.size(0));
      // The gradient of a log-probability is the one-hot label less the softmax. That difference is
      // taken before it is rounded.
      const at::Tensor logits = wide_product(hidden, rows.t());
      const at::Tensor at_label = logits.gather(1, column).sub_(normalizer).exp_();
      const at::Tensor d_logits =
          shifted_exp(logits, normalizer, against, hidden.scalar_type()).values;
      d_logits.scatter_(
          1, column,
          at::where(is_here, at_label - 1, at_label).mul_(against).to(d_logits.scalar_type()));
      d_hidden.add_(product(d_logits, rows));
      if (!d_weight.defined()) continue;
      nn::detail::product_into(d_weight.slice(0, first, first + width), d_logits.t(), hidden);
    }
    return {d_hidden.to(hidden.scalar_type()), d_weight, {}, {}, {}};
  }
};

}  // namespace

at::Tensor label_log_probs(const at::Tensor& hidden, const at::Tensor& weight,
                           const at::Tensor& labels, int64_t chunk_elements) {
  // Backward runs outside autocast, so the cast is made here, once.
  const c10::DeviceType device = hidden.device().type();
  const auto dtype = at::autocast::is_autocast_enabled(device)
                         ? at::autocast::get_autocast_dtype(device)
                         : weight.scalar_type();
  const int64_t width =
      std::max<int64_t>(chunk_elements / std::max<int64_t>(hidden.size(0), 1) / 64, 1) * 64;
  const bool keeps_slope =
      at::GradMode::is_enabled() && hidden.requires_grad() && !weight.requires_grad();
  return LogProbs::apply(hidden.to(dtype), weight.to(dtype), labels, width, keeps_slope);
}

}  // namespace lockstep::models
