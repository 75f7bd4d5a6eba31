#include "direct_linear.h"

#include <ATen/autocast_mode.h>

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/replica.h>
#include <lockstep/nn/layers.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct DirectLinear : torch::autograd::Function<DirectLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->save_for_backward({rows, weight});
    // Hooks on saved tensors give back another tensor, by which the parameter could not be found.
    context->saved_data["parameter"] = weight;
    context->saved_data["bias"] = bias.has_value();
    return at::linear(rows, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& rows = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& of_output = gradients[0];
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = of_output.mm(weight);
    if (context->needs_input_grad(1)) {
      const ParameterState* const parameter = state_of(context->saved_data["parameter"].toTensor());
      const bool same_dtype = !at::autocast::is_autocast_enabled(weight.device().type());
      const bool only_to_grad = backward_accumulates_everything() && !at::GradMode::is_enabled();
      if (parameter != nullptr && same_dtype && only_to_grad) {
        result[1] = parameter->replica.reducer().lend(*parameter);
      }
      result[1] =
          result[1].defined() ? at::mm_out(result[1], of_output.t(), rows) : of_output.t().mm(rows);
    }
    if (context->saved_data["bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = of_output.sum(0);
    }
    return result;
  }
};

at::Tensor product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const ParameterState* const parameter = state_of(weight);
  const bool worthwhile = parameter != nullptr && parameter->bucket != nullptr &&
                          !parameter->bucket->absorbs() && weight.requires_grad() &&
                          weight.is_floating_point() && at::GradMode::is_enabled();
  if (!worthwhile || x.dim() < 2 || x.layout() != at::kStrided ||
      at::autocast::is_autocast_enabled(x.device().type())) {
    return at::linear(x, weight, bias);
  }
  const at::Tensor y = DirectLinear::apply(x.flatten(0, -2), weight,
                                           bias.defined() ? std::optional(bias) : std::nullopt);
  return x.dim() == 2 ? y : y.unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

}  // namespace

void write_gradients_into_buckets(torch::nn::Module& model) {
  for (const auto& [prefix, module] : nn::detail::modules_of(model)) {
    if (auto* const linear = module->as<nn::Linear>()) linear->product = product;
  }
}

}  // namespace lockstep::detail
