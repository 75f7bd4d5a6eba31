#include "log_probs.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <torch/autograd.h>

namespace lockstep::models {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The chunks cut the vocabulary and not the rows. That way the weight is read once, and each chunk
// of its gradient is written once.
struct LogProbs : torch::autograd::Function<LogProbs> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& labels, int64_t width) {
    const auto wide = at::toOpMathType(hidden.scalar_type());
    at::Tensor normalizer = hidden.new_full({hidden.size(0)}, -INFINITY, wide);
    at::Tensor chosen = at::zeros_like(normalizer);
    for (int64_t first = 0; first < weight.size(0); first += width) {
      const at::Tensor logits = at::mm(hidden, weight.slice(0, first, first + width).t()).to(wide);
      const at::Tensor column = (labels - first).clamp(0, logits.size(1) - 1);
      chosen = at::where(labels >= first, logits.gather(1, column.unsqueeze(1)).squeeze(1), chosen);
      const at::Tensor largest = logits.amax(1, /*keepdim=*/true);
      normalizer =
          at::logaddexp(normalizer, logits.sub_(largest).exp_().sum(1).log_() + largest.squeeze(1));
    }
    context->save_for_backward({hidden, weight, labels, normalizer});
    context->saved_data["width"] = width;
    return chosen - normalizer;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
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
      const at::Tensor d_logits = at::mm(hidden, rows.t())
                                      .to(normalizer.scalar_type())
                                      .sub_(normalizer.unsqueeze(1))
                                      .exp_()
                                      .mul_(-incoming)
                                      .scatter_add_(1, inside, incoming * (column == inside))
                                      .to(hidden.scalar_type());
      d_hidden.add_(at::mm(d_logits, rows));
      if (!d_weight.defined()) continue;
      at::Tensor d_rows = d_weight.slice(0, first, first + width);
      at::mm_out(d_rows, d_logits.t(), hidden);
    }
    return {d_hidden.to(hidden.scalar_type()), d_weight, {}, {}};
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
  return LogProbs::apply(hidden.to(dtype), weight.to(dtype), labels, width);
}

}  // namespace lockstep::models
