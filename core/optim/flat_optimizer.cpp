#include "flat_optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail {
namespace {

// Where a 16-bit weight is no longer its rounded master, somebody has written to it, and the master
// takes that value. No mark can tell, since a write through `.data()` leaves none. Small tensors
// are joined, so that they do not each cost several kernels.
void take_edits(at::TensorList weights, at::TensorList masters) {
  constexpr int64_t kJoinedElements = int64_t{1} << 20;
  for (size_t first = 0, end = 1; first < masters.size(); first = end++) {
    int64_t elements = masters[first].numel();
    while (end < masters.size() && elements + masters[end].numel() <= kJoinedElements)
      elements += masters[end++].numel();
    const at::TensorList some = masters.slice(first, end - first);
    const bool joins = some.size() > 1;
    at::Tensor master = joins ? at::cat(some) : some[0];
    const at::Tensor weight = joins ? at::cat(weights.slice(first, some.size())) : weights[first];
    at::where_out(master, master.to(weight.scalar_type()) == weight, master, weight);
    if (joins) at::_foreach_copy_(some, at::unflatten_dense_tensors(master, some));
  }
}

}  // namespace

FlatOptimizer::FlatOptimizer(std::shared_ptr<Reducer> reducer, const Groups& groups,
                             StepOptions options)
    : reducer_(std::move(reducer)), options_(options) {
  if (options.clip_norm && !(*options.clip_norm > 0))
    throw std::invalid_argument("clip_norm must be positive. Leave it unset for no clipping.");
  list_parameters(groups);
  reducer_->non_finite().allow(NonFiniteCheck::Policy::skip);
}

// A parameter that is in several groups counts for the first.
std::vector<Parameter*> FlatOptimizer::list_parameters(const Groups& groups) {
  std::vector<Parameter*> parameters;
  group_of_.assign(replica_.parameters.size(), {});
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& tensor : groups[group].parameters) {
      Parameter* const parameter = find_parameter(tensor);
      if (parameter == nullptr || &parameter->replica != &replica_) {
        replica_.check_structure();
        throw std::invalid_argument(
            fmt::format("a parameter of shape {} is not in the model of this optimizer's "
                        "DistributedDataParallel, or that has ended. Register it before attaching.",
                        tensor.sizes()));
      }
      if (group_of_[parameter->index]) continue;
      group_of_[parameter->index] = group;
      parameters.push_back(parameter);
    }
  }
  for (const Parameter& each : replica_.parameters) {
    if (!group_of_[each.index] && each.tensor.requires_grad())
      replica_.layout->check_left_out(each);
  }
  return parameters;
}

FlatOptimizer::State& FlatOptimizer::state_for(const Parameter& parameter,
                                               const at::Tensor& weights, size_t moments) {
  State& state = states_[&parameter];
  if (!state.step.defined()) {
    state.step = weights.new_zeros({}, at::kFloat);
    if (weights.itemsize() == 2) state.master = weights.to(at::kFloat);
  }
  while (state.moments.size() < moments)
    state.moments.push_back(at::zeros_like(state.master.defined() ? state.master : weights));
  return state;
}

std::vector<at::Tensor> FlatOptimizer::gradients(const Groups& groups) {
  const std::vector<Parameter*> parameters = list_parameters(groups);
  BackwardCoordinator::of(replica_.group)->finish_interrupted(*reducer_);
  std::vector<at::Tensor> all;
  for (const Parameter* parameter : parameters)
    all.push_back(parameter->gradient->reduced().values);
  return all;
}

// Clipping is one more division, which the fused step does for free.
std::optional<at::Tensor> FlatOptimizer::divisor(const std::vector<Parameter*>& parameters,
                                                 const Reduction& reduction) {
  const double count = reduction.divisor;
  if (!options_.clip_norm)
    return count == 1 ? std::nullopt : std::optional(at::full_like(reduction.found_inf, count));
  std::map<std::pair<size_t, at::ScalarType>, std::vector<at::Tensor>> lists;
  for (const Parameter* parameter : parameters) {
    const at::Tensor& gradient = reduction.gradients[parameter->index];
    if (gradient.numel() > 0)
      lists[{*group_of_[parameter->index], gradient.scalar_type()}].push_back(gradient);
  }
  at::Tensor squares;
  for (const auto& [key, list] : lists) {
    const at::Tensor part = at::stack(at::_foreach_norm(list)).to(at::kDouble).square().sum();
    squares = squares.defined() ? squares + part : part;
  }
  if (!squares.defined()) squares = reduction.found_inf.new_zeros({}, at::kDouble);
  replica_.communicator().run(
      {Collective::Kind::all_reduce, squares, squares, replica_.layout->combine_squares()},
      {.label = "the gradient norm"});
  // Each operator is a launch on a GPU, where the gradients are usually divided already.
  gradient_norm = (count == 1 ? squares.sqrt() : squares.sqrt() / count).to(at::kFloat);
  const at::Tensor clipping = ((gradient_norm + 1e-6) / *options_.clip_norm).clamp_min(1);
  return count == 1 ? clipping : clipping * count;
}

void FlatOptimizer::update(const std::vector<Parameter*>& parameters, const Groups& groups,
                           const Reduction& reduction, const std::optional<at::Tensor>& divisor) {
  Layout& layout = *replica_.layout;
  std::map<std::pair<size_t, at::ScalarType>, FlatBatch> batches;
  Copies masters_to_weights;
  std::vector<at::Tensor> all_weights;
  // These include the parameters of which this rank has no shard, so that all ranks count alike.
  std::vector<at::Tensor> all_steps;
  for (Parameter* parameter : parameters) {
    const size_t group = *group_of_[parameter->index];
    const size_t moments = groups[group].moment_names.size();
    const at::Tensor& weights = all_weights.emplace_back(layout.own_weights(*parameter));
    const State& state = state_for(*parameter, weights, moments);
    all_steps.push_back(state.step);
    std::vector<at::Tensor> mirrors;
    if (weights.scalar_type() == at::kFloat && groups[group].writes_mirrors)
      mirrors = layout.take_mirrors(*parameter);
    if (weights.numel() == 0) continue;

    if (state.master.defined()) masters_to_weights.add(weights, state.master);
    const at::Tensor& stepped = state.master.defined() ? state.master : weights;
    FlatBatch& batch = batches[{group, stepped.scalar_type()}];
    batch.weights.push_back(stepped);
    batch.gradients.push_back(reduction.gradients[parameter->index]);
    batch.steps.push_back(state.step);
    batch.mirrors.push_back(std::move(mirrors));
    for (size_t index = 0; index < moments; ++index)
      batch.moments.at(index).push_back(state.moments[index]);
  }

  for (const auto& [dtypes, lists] : masters_to_weights.lists) take_edits(lists[0], lists[1]);
  at::_foreach_add_(all_steps, 1 - reduction.found_inf);
  for (auto& [key, batch] : batches) {
    batch.divisor = divisor;
    batch.found_inf = reduction.found_inf;
    groups[key.first].apply(batch);
  }
  masters_to_weights.run();
  for (size_t index = 0; index < parameters.size(); ++index) {
    layout.store(*parameters[index], all_weights[index]);
    // As after any in-place change, autograd then refuses a graph from before this step.
    parameters[index]->tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void FlatOptimizer::step(const Groups& groups) {
  const PlainOperators plain;
  const at::Tensor scalers_verdict = std::exchange(overflowed, {});
  std::vector<Parameter*> parameters = list_parameters(groups);
  BackwardCoordinator::of(replica_.group)->finish_interrupted(*reducer_);
  Reduction reduction = reducer_->reduction(parameters);
  if (scalers_verdict.defined())
    reduction.found_inf = at::maximum(reduction.found_inf, scalers_verdict);
  std::erase_if(parameters,
                [&](const Parameter* each) { return !reduction.gradients[each->index].defined(); });
  if (parameters.empty()) return;
  Copies widening;
  for (const Parameter* parameter : parameters) {
    parameter->check_unchanged();
    at::Tensor& gradient = reduction.gradients[parameter->index];
    if (gradient.itemsize() == 2)
      gradient = widening.add(at::empty_like(gradient, at::kFloat), gradient);
  }
  widening.run();

  std::vector<double> rates;
  for (const FlatGroup& group : groups) rates.push_back(group.rate);
  const bool overwrites_edits = replica_.layout->begin_step(rates);
  for (const auto& observer : replica_.observers) observer->on_step(overwrites_edits);
  const std::optional<at::Tensor> scale = divisor(parameters, reduction);
  // Parameters that share memory are stepped one after the other, as LibTorch's optimizers do.
  for (const auto& list : split_overlapping(parameters)) update(list, groups, reduction, scale);
  reducer_->after_step();
  replica_.layout->end_step();
}

void FlatOptimizer::zero_grad(bool set_to_none, const std::function<void()>& of_frontend) {
  BackwardCoordinator::of(replica_.group)->notice_failure();
  reducer_->zero_grad(set_to_none, of_frontend);
}

void FlatOptimizer::transfer_state(const Store& store, const Groups& groups) {
  const PlainOperators plain;
  Layout& layout = *replica_.layout;
  for (Parameter* parameter : list_parameters(groups)) {
    const auto has = std::bind_front(store.has, parameter->tensor);
    const std::vector<std::string>& names = groups[*group_of_[parameter->index]].moment_names;
    if (store.is_loading) {
      states_.erase(parameter);
      if (!has("step") && (names.empty() || !has(names[0]))) continue;
      if (parameter->bucket == nullptr) reducer_->add_buckets({parameter});
    } else if (!states_.contains(parameter)) {
      continue;
    }
    const State& state = state_for(*parameter, layout.own_weights(*parameter), names.size());
    // What the checkpoint lacks, such as a momentum that was not in use then, starts afresh.
    const auto transfer = [&](const std::string& name, const TensorShard& shard) {
      if (!store.is_loading || has(name)) store.transfer(parameter->tensor, name, shard);
    };
    transfer("step", {state.step});
    for (size_t index = 0; index < names.size(); ++index)
      transfer(names[index], layout.shard_of_state(*parameter, state.moments[index]));
    if (state.master.defined()) transfer("master", layout.shard_of_state(*parameter, state.master));
  }
}

}  // namespace lockstep::detail
