#include "differentiable_sum.h"

#include <lockstep/core/backward/coordinator.h>

namespace lockstep::detail {
namespace {

struct KeptScope : torch::CustomClassHolder {
  explicit KeptScope(Scope scope) : scope(std::move(scope)) {}
  Scope scope;
};

struct SumCall : torch::CustomClassHolder {
  SumCall(ProcessGroup group, std::string label)
      : group(std::move(group)), label(std::move(label)) {}
  ProcessGroup group;
  std::string label;
};

struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& tensor,
                            const c10::intrusive_ptr<SumCall>& call) {
    const auto coordinator = BackwardCoordinator::of(call->group);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    keep_with_node(*context, coordinator->expect_collectives());
    at::Tensor sum = tensor.clone(at::MemoryFormat::Contiguous);
    coordinator->all_reduce(sum, call->label);
    return sum;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& call = static_cast<SumCall&>(*context->saved_data["call"].toCapsule());
    return {differentiable_sum(call.group, gradients[0], call.label), {}};
  }
};

}  // namespace

at::Tensor differentiable_sum(const ProcessGroup& group, const at::Tensor& tensor,
                              const std::string& label) {
  return SumOverRanks::apply(tensor, c10::make_intrusive<SumCall>(group, label));
}

void keep_with_node(torch::autograd::AutogradContext& context, Scope scope) {
  context.saved_data["scope"] =
      c10::IValue::make_capsule(c10::make_intrusive<KeptScope>(std::move(scope)));
}

}  // namespace lockstep::detail
