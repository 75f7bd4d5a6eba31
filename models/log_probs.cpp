#include "log_probs.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

#include <lockstep/nn/products.h>

namespace lockstep::models {
namespace {

using nn::detail::product;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The chunks cut the vocabulary and not the rows. That way the weight is read once, and each chunk
// of its gradient is written once.
//
// With respect to its row, the slope of a log-probability is the label's weights less their mean
// under the softmax. If only that is wanted, as under LoRA, forward keeps a running mean as flash
// attention does, and backward need not compute the logits again.
struct LogProbs : torch::autograd::Function<LogProbs> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& labels, int64_t width,
                            bool keeps_slope) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto wide = at::toOpMathType(hidden.scalar_type());
    at::Tensor largest = hidden.new_full({hidden.size(0), 1}, -INFINITY, wide);
    at::Tensor chosen = at::zeros_like(largest);
    const at::Tensor sum = at::zeros_like(largest);
    const at::Tensor mean = keeps_slope ? at::zeros_like(hidden, wide) : at::Tensor();
    const at::Tensor places = labels.unsqueeze(1);
    for (int64_t first = 0; first < weight.size(0); first += width) {
      const at::Tensor rows = weight.slice(0, first, first + width);
      const at::Tensor logits = product(hidden, rows.t()).to(wide);
      chosen = at::where(places >= first,
                         logits.gather(1, (places - first).clamp(0, rows.size(0) - 1)), chosen);
      const at::Tensor before = std::exchange(largest, at::maximum(largest, logits.amax(1, true)));
      const at::Tensor rescale = before.sub_(largest).exp_();
      sum.mul_(rescale).add_(logits.sub_(largest).exp_().sum(1, true));
      if (keeps_slope) mean.mul_(rescale).add_(product(logits.to(hidden.scalar_type()), rows));
    }
    // Its largest term is 1, except in a dry run on simulated GPUs, which would log NaN.
    const at::Tensor normalizer = (sum.clamp_min_(1).log() + largest).squeeze(1);
    context->save_for_backward(keeps_slope
                                   ? variable_list{(weight.index_select(0, labels) - mean.div_(sum))
                                                       .to(hidden.scalar_type())}
                                   : variable_list{hidden, weight, labels, normalizer});
    context->saved_data["width"] = width;
    return chosen.squeeze(1) - normalizer;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    if (saved.size() == 1) return {saved[0] * gradients[0].unsqueeze(1), {}, {}, {}, {}};
    const auto [hidden, weight, labels, normalizer] =
        std::tie(saved[0], saved[1], saved[2], saved[3]);
    const int64_t width = context->saved_data["width"].toInt();
    const at::Tensor incoming = gradients[0].unsqueeze(1);
    const at::Tensor d_hidden = at::zeros_like(hidden, normalizer.scalar_type());
    const at::Tensor d_weight =
        context->needs_input_grad(1) ? at::empty_like(weight) : at::Tensor();
    for (int64_t first = 0; first < weight.size(0); first += width) {
      const at::Tensor rows = weight.slice(0, first, first + width);
      const at::Tensor column = (labels - first).unsqueeze(1);
      const at::Tensor inside = column.clamp(0, rows.size(0) - 1);
      // The gradient of a log-probability is the one-hot label less the softmax.
      const at::Tensor d_logits = product(hidden, rows.t())
                                      .to(normalizer.scalar_type())
                                      .sub_(normalizer.unsqueeze(1))
                                      .exp_()
                                      .mul_(-incoming)
                                      .scatter_add_(1, inside, incoming * (column == inside))
                                      .to(hidden.scalar_type());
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
