// Gives each rank's loss its weight in the whole batch.
//
// The buckets hold weight · gradient, and the reduction divides their sum by the total weight. If
// the user can see a gradient on its way, through a hook or a leaf, the loss is divided by the
// total at once, and each parameter's gradient is multiplied by it as it arrives. So only such a
// backward has to wait for the other ranks' weights, and the buckets get the same either way.
#include <lockstep/comm/control/wire.h>
#include <lockstep/core/backward/crossings.h>

namespace lockstep::detail {
namespace {

// Each rank has only a part of the gradients inside a `DataParallel`, so backward has to get there
// through the outputs, and to leave through the inputs.
void check_borders(const Graph& graph, const std::vector<AutogradListener::Wanted>& wanted = {}) {
  using Wanted = AutogradListener::Wanted;
  if (graph.leaks || std::ranges::any_of(wanted, &Wanted::is_split)) {
    throw std::invalid_argument(
        "backward has reached a tensor that was made inside the forward of a DataParallel and was "
        "not returned, such as a loss that the model keeps in a member. It covers only this rank's "
        "rows. Return it from forward.");
  }
  if (graph.captures) {
    throw std::invalid_argument(
        "the forward of a DataParallel has used a tensor with a graph that was not among its "
        "arguments, such as one that a lambda has captured. Pass it as an argument.");
  }
  if (graph.bypasses_hook || std::ranges::any_of(wanted, &Wanted::is_bypassed)) {
    throw std::invalid_argument(
        "the gradient of an output of a DataParallel is asked for, but forward has also used that "
        "tensor, so a part of it would be missing. Make two calls of run: one that returns the "
        "tensor, and one that takes it.");
  }
}

}  // namespace

// This rank does not wait for the others here. After a backward that threw, the ranks may be at
// different attempts, so they announce only once for each reduction.
void BackwardCoordinator::announce_count(double count, Site site) {
  if (announcement_) return;
  const auto total = std::make_shared<double>();
  const auto add_up = [total](const ControlChannel::Payloads& counts) {
    for (const std::string& each : counts) *total += std::get<0>(wire::read<double>(each));
  };
  const Call call{.operation = "the start of ddp.backward", .site = site};
  group_.communicator().refuse_in_child(call);
  announcement_ = {group_.communicator().channel().post(call, wire::pack(count), add_up), total};
}

double BackwardCoordinator::announced_total() {
  group_.communicator().channel().queue().wait(announcement_->ticket);
  return *announcement_->total > 0 ? *announcement_->total : 1;
}

bool BackwardCoordinator::takes_shares() const {
  // `check_port` runs the whole batch in such a region.
  return !current_region() && std::ranges::any_of(reducers_, [](auto* each) {
    return !each->replica().sees_whole_batch;
  });
}

BackwardCoordinator::Factors BackwardCoordinator::choose_factors(
    const Graph& graph, const std::vector<Reducer*>& reached) {
  const bool sees_whole_batch =
      std::ranges::any_of(reached, [](auto* each) { return each->replica().sees_whole_batch; });
  const bool is_observed = graph.runs_users_code || !graph.foreign_leaves.empty();
  const double ranks = group_.size();
  if (pass_) {
    if (!(is_observed || sees_whole_batch) || pass_->primary == nullptr) return {pass_->weight, 1};
    const double total = announced_total() / (sees_whole_batch ? ranks : 1);
    return {pass_->weight / total, total};
  }
  plain_weight_ = 1;
  if (sees_whole_batch || !takes_shares()) return {1, 1};
  if (reached.empty()) {
    // A hook or a custom function may still get to a model, or the loss may be another model's.
    is_unweighed_ = true;
    plain_weight_ = shares.weight();
    return {1, graph.runs_users_code ? plain_weight_.value_or(1) : 1};
  }
  if (foreign_leaves_.is_continued_by(graph)) return {1, ranks};
  const double weight = *(plain_weight_ = Shares::require(shares.weight()));
  return is_observed ? Factors{weight / ranks, ranks} : Factors{weight, 1};
}

// What an unweighed backward gives may be used in a weighed one later, as a cached gradient is.
double BackwardCoordinator::to_common_scale(bool is_in_loss) const {
  return is_in_loss && is_unweighed_ ? Shares::require(shares.weight()) : factor_of_parameters_;
}

void BackwardCoordinator::sum_gradients(const at::Tensor& tensor, std::string_view label) {
  if (factor_of_parameters_ != 1) tensor.mul_(factor_of_parameters_);
  all_reduce(tensor, label);
  if (factor_of_parameters_ != 1 && factor_of_parameters_ > 0) tensor.div_(factor_of_parameters_);
}

void BackwardCoordinator::check_graph(const Graph& graph, const std::vector<Reducer*>& reached) {
  const auto region = current_region();
  const bool is_inside = region && region->is_split;
  if (is_inside && !reached.empty()) {
    throw std::invalid_argument(
        "backward was called inside the forward of a DataParallel, which has only this rank's "
        "rows. Return the outputs, and call backward on a loss of those.");
  }
  if (!is_inside) check_borders(graph);
  // A new leaf may be an input, or a head that has been replaced.
  if (foreign_leaves_.add(graph)) {
    for (const Reducer* each : reducers_) each->replica().check_structure();
  }
  if (group_.size() == 1 || is_inside) return;
  const bool has_shares = !reached.empty() && std::ranges::none_of(reached, [](auto* each) {
    return each->replica().sees_whole_batch;
  });
  std::vector<at::Tensor> with_own_gradients;
  for (const Graph::Leaf& leaf : graph.foreign_leaves) {
    if (has_shares || leaf.is_inside) with_own_gradients.push_back(leaf.tensor);
  }
  foreign_leaves_.refuse_trained(with_own_gradients, shares.batch_number());
}

void BackwardCoordinator::run_backward(const Graph& graph, const std::function<void(double)>& run) {
  notice_failure();
  const std::vector<Reducer*> reached = reducers_of(graph.parameters);
  check_graph(graph, reached);
  const Scope forget = defer([this] {
    is_unweighed_ = false;
    factor_of_parameters_ = 1;
  });
  const Factors factors = choose_factors(graph, reached);
  factor_of_parameters_ = factors.of_parameters;
  if (!reached.empty()) foreign_leaves_.mark_weighed(graph);
  // The parameters' hooks wait for the reduction.
  std::vector<Scope> held;
  for (const Reducer* reducer : reducers_) {
    for (const Parameter& each : reducer->replica().parameters) {
      if (Scope hooks = hold_gradient_hooks(each.tensor, factors.of_parameters))
        held.push_back(std::move(hooks));
    }
  }
  try {
    run(factors.of_loss);
  } catch (...) {
    on_failure(reached);
    throw;
  }
}

// With shares, the result is the gradient of this rank's own loss. With `DataParallel` it is one
// process's, for which the parts of the ranks are averaged.
std::vector<at::Tensor> BackwardCoordinator::run_grad(
    const Graph& graph, const std::vector<Wanted>& wanted,
    const std::function<std::vector<at::Tensor>()>& run) {
  if (current_region()) return run();
  check_borders(graph, wanted);
  std::vector<Hooked> asked_for;
  std::vector<size_t> partial;
  std::vector<Scope> held;
  for (size_t index = 0; index < wanted.size(); ++index) {
    Parameter* const parameter = wanted[index].parameter;
    if (parameter != nullptr) asked_for.push_back({parameter});
    const bool is_whole = parameter != nullptr && parameter->replica.sees_whole_batch;
    if (group_.size() == 1 || !(is_whole || wanted[index].is_partial)) continue;
    // A rank may have taken a branch without that parameter, so any output that was split counts.
    if (!graph.has_inside) continue;
    partial.push_back(index);
    if (is_whole) held.push_back(hold_gradient_hooks(parameter->tensor, 1));
  }
  for (const Reducer* reducer : reducers_of(asked_for)) {
    for (const auto& observer : reducer->replica().observers) observer->on_grad_call();
  }
  is_unweighed_ = takes_shares();
  const Scope forget = defer([this] { is_unweighed_ = false; });
  std::vector<at::Tensor> gradients = run();

  for (const size_t index : partial) {
    at::Tensor& gradient = gradients[index];
    if (!group_.any(gradient.defined())) continue;
    if (!gradient.defined()) gradient = at::zeros(wanted[index].sizes, wanted[index].options);
    gradient = sum_of_ranks(shared_from_this(), gradient / group_.size());
    const Parameter* const parameter = wanted[index].parameter;
    if (parameter != nullptr) gradient = run_gradient_hooks(parameter->tensor, gradient);
  }
  return gradients;
}

}  // namespace lockstep::detail
