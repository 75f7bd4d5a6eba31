#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/differentiable_collectives.h>
#include <lockstep/core/transform/differentiable_sum.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What backward needs of a call.
struct Spread : torch::CustomClassHolder {
  Spread(ProcessGroup group, std::string label)
      : group(std::move(group)), label(std::move(label)) {}

  ProcessGroup group;
  std::string label;
  /// This rank's rows of the result, if it is a gather.
  std::optional<std::pair<int64_t, int64_t>> rows;
  std::shared_ptr<detail::BackwardCoordinator> coordinator = detail::BackwardCoordinator::of(group);
  Scope expects_collectives = coordinator->expect_collectives();
};

// `result` has been computed from `input` over all ranks, without a graph.
struct SumInBackward : torch::autograd::Function<SumInBackward> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/,
                            const std::function<at::Tensor()>& result,
                            const c10::intrusive_ptr<Spread>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return result();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& call = static_cast<Spread&>(*context->saved_data["call"].toCapsule());
    call.coordinator->warnings().note_whole_batch_term("SumInBackward");
    const at::Tensor sum = detail::differentiable_sum(call.group, gradients[0], call.label);
    // From here on, buckets may overlap with backward again.
    if (!detail::backward_keeps_graph()) call.expects_collectives.reset();
    return {call.rows ? sum.narrow(0, call.rows->first, call.rows->second) : sum, {}, {}};
  }
};

// Backward is collective, so it must reach this call on a rank whose input has no graph too.
at::Tensor with_graph_if_any_has_one(const ProcessGroup& group, const at::Tensor& input,
                                     Site site) {
  if (!input.defined()) {
    throw std::invalid_argument(
        detail::describe({.operation = "the tensor", .site = site}) +
        " is undefined. A rank without samples passes zero rows, or a sum of zeros.");
  }
  const bool has_graph = at::GradMode::is_enabled() && input.requires_grad();
  return group.any(has_graph, site) && !has_graph ? input.detach().requires_grad_() : input;
}

}  // namespace

at::Tensor gather_with_gradient(const ProcessGroup& group, const at::Tensor& rows, Site site) {
  const at::Tensor input = with_graph_if_any_has_one(group, rows, site);
  const auto call = c10::make_intrusive<Spread>(group, "the backward of gather_with_gradient");
  const auto gather = [&] {
    const detail::PlainOperators plain;
    const std::vector<at::Tensor> parts = group.all_gather(input, site);
    int64_t begin = 0;
    for (int rank = 0; rank < group.rank(); ++rank) begin += parts[rank].size(0);
    call->rows.emplace(begin, parts[group.rank()].size(0));
    return at::cat(parts);
  };
  return SumInBackward::apply(at::atleast_1d(input), std::function<at::Tensor()>(gather), call);
}

at::Tensor sum_with_gradient(const ProcessGroup& group, const at::Tensor& tensor, Site site) {
  const at::Tensor input = with_graph_if_any_has_one(group, tensor, site);
  const auto sum = [&] {
    const detail::PlainOperators plain;
    at::Tensor result = input.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(result, Reduce::sum, site);
    return result;
  };
  return SumInBackward::apply(
      input, std::function<at::Tensor()>(sum),
      c10::make_intrusive<Spread>(group, "the backward of sum_with_gradient"));
}

}  // namespace lockstep
