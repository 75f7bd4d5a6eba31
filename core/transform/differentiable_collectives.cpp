#include <lockstep/core/differentiable_collectives.h>
#include <lockstep/core/transform/sync.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A result that every rank has computed from all ranks' inputs.
struct SharedResult {
  ProcessGroup group;
  std::string label;
  /// Whether the user has asked for it, so that it is a term of the loss over the whole batch.
  bool is_in_loss = true;
  /// This rank's rows of the result, if it is a gather.
  std::optional<Share> rows = {};
  std::shared_ptr<detail::BackwardCoordinator> coordinator = detail::BackwardCoordinator::of(group);
  Scope expects_collectives = coordinator->expect_collectives();
};

// Each rank's input gets the sum of the gradients of all ranks' results.
struct SumInBackward : torch::autograd::Function<SumInBackward> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/,
                            SharedResult call,
                            const std::function<at::Tensor(SharedResult&)>& compute) {
    const detail::PlainOperators plain;
    at::Tensor result = compute(call);
    detail::Saved<SharedResult>::put(context, std::move(call));
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    SharedResult& call = detail::Saved<SharedResult>::get(context);
    const at::Tensor sum =
        detail::sum_of_gradients(call.group, gradients[0], call.label, call.is_in_loss);
    // From here on, buckets may overlap with backward again.
    if (!detail::backward_keeps_graph()) call.expects_collectives.reset();
    return {call.rows ? sum.narrow(0, call.rows->begin, call.rows->size) : sum, {}, {}};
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
  const bool has_one = detail::has_graph(input);
  return group.any(has_one, site) && !has_one ? input.detach().requires_grad_() : input;
}

// A `DataParallel` gives each rank all rows of a batch that is too small to split.
bool has_whole_batch() {
  const auto region = detail::current_region();
  return region && !region->is_split;
}

}  // namespace

at::Tensor detail::differentiable_sum(const ProcessGroup& group, const at::Tensor& tensor,
                                      const std::string& label) {
  return SumInBackward::apply(tensor, SharedResult{group, label, false}, [&](SharedResult& call) {
    at::Tensor sum = tensor.clone(at::MemoryFormat::Contiguous);
    call.coordinator->all_reduce(sum, label);
    return sum;
  });
}

at::Tensor detail::sum_of_gradients(const ProcessGroup& group, const at::Tensor& gradient,
                                    const std::string& label, bool is_in_loss) {
  const double scale = BackwardCoordinator::of(group)->to_common_scale(is_in_loss);
  if (scale == 1) return differentiable_sum(group, gradient, label);
  // A rank whose scale is 0 has no rows, so what it gets does not count.
  return differentiable_sum(group, gradient * scale, label) / (scale > 0 ? scale : 1);
}

at::Tensor gather_with_gradient(const ProcessGroup& group, const at::Tensor& rows, Site site) {
  if (has_whole_batch()) return at::atleast_1d(rows).clone();
  const at::Tensor input = with_graph_if_any_has_one(group, rows, site);
  const auto gather = [&](SharedResult& call) {
    const std::vector<at::Tensor> parts = group.all_gather(input, site);
    call.rows = Share{0, parts[group.rank()].size(0)};
    for (int rank = 0; rank < group.rank(); ++rank) call.rows->begin += parts[rank].size(0);
    return at::cat(parts);
  };
  return SumInBackward::apply(at::atleast_1d(input),
                              SharedResult{group, "the backward of gather_with_gradient"}, gather);
}

at::Tensor sum_with_gradient(const ProcessGroup& group, const at::Tensor& tensor, Site site) {
  if (has_whole_batch()) return tensor.clone();
  const at::Tensor input = with_graph_if_any_has_one(group, tensor, site);
  const auto sum = [&](SharedResult& /*call*/) {
    at::Tensor result = input.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(result, Reduce::sum, site);
    return result;
  };
  return SumInBackward::apply(input, SharedResult{group, "the backward of sum_with_gradient"}, sum);
}

}  // namespace lockstep
