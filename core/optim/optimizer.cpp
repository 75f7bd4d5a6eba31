#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/backward/coordinator.h>
#include <lockstep/core/optim/master_weights.h>
#include <lockstep/core/optimizer.h>

namespace lockstep {
namespace {

using detail::BackwardCoordinator;
using detail::ParameterState;
using detail::Reduction;

[[noreturn]] void refuse_serialization() {
  throw std::invalid_argument(
      "torch::save and torch::load cannot handle lockstep's optimizers, whose state may be spread "
      "over the ranks. Use lockstep::Checkpoints.");
}

// A program may add a group again after the resume that has brought it back.
void drop_restored_twins(std::vector<torch::optim::OptimizerParamGroup>& groups) {
  if (groups.size() < 2 || groups.back().params().empty()) return;
  const auto twin = std::find_if(groups.begin(), groups.end() - 1, [&](const auto& group) {
    return std::ranges::equal(group.params(), groups.back().params(), &at::Tensor::is_same);
  });
  if (twin == groups.end() - 1) return;
  groups.back().options().set_lr(twin->options().get_lr());
  twin->set_options(groups.back().options().clone());
  groups.pop_back();
}

}  // namespace

/// For this rank's shard of one parameter.
struct Optimizer::State {
  explicit State(const at::Tensor& weights)
      : step(weights.new_zeros({}, at::kFloat)),
        master(weights.itemsize() == 2 ? weights.to(at::kFloat) : at::Tensor()) {}

  void ensure_moments(size_t count, const at::Tensor& weights) {
    while (moments.size() < count) {
      moments.push_back(at::zeros_like(master.defined() ? master : weights));
    }
  }

  at::Tensor step;
  std::vector<at::Tensor> moments;
  at::Tensor master;
};

/// The optimizer's parameters, each listed once.
struct Optimizer::Members {
  std::vector<ParameterState*> parameters;
  /// By the index of the parameter.
  std::vector<std::optional<size_t>> groups;

  size_t group_of(const ParameterState& parameter) const {
    return groups[parameter.index].value_or(0);
  }
};

Optimizer::Optimizer(DistributedDataParallel& ddp, const ParameterGroups& parameters,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults, StepOptions options)
    : torch::optim::Optimizer(parameters.groups, std::move(defaults)),
      replica_(ddp.replica()),
      options_(options) {
  if (options.clip_norm && !(*options.clip_norm > 0)) {
    throw std::invalid_argument("clip_norm must be positive. Leave it unset for no clipping.");
  }
  members();
  replica_->non_finite().allow(detail::NonFiniteCheck::Policy::skip);
  if (!options.clip_norm && !options.quiet && !replica_->layout().shows_reduced_gradients() &&
      replica_->group().rank() == 0) {
    detail::print_lines(
        "note: this model's gradients are sharded, so clip_grad_norm_ does nothing, and the "
        "zero_grad of a module or of torch::optim::Optimizer does not see them once they are "
        "reduced. Give lockstep's optimizer a clip_norm, and call its own zero_grad. Its option "
        "quiet turns this note off.");
  }
}

Optimizer::~Optimizer() = default;

Optimizer::Members Optimizer::members() {
  drop_restored_twins(param_groups_);
  Members members{.groups = std::vector<std::optional<size_t>>(replica_->parameters().size())};
  for (size_t group = 0; group < param_groups_.size(); ++group) {
    for (const at::Tensor& tensor : param_groups_[group].params()) {
      ParameterState* const parameter = detail::state_of(tensor);
      if (parameter == nullptr || &parameter->replica != replica_.get()) {
        replica_->drift().check_structure();
        throw std::invalid_argument(
            fmt::format("a parameter of shape {} is not in the model of this optimizer's "
                        "DistributedDataParallel, or that has ended. Register it before attaching.",
                        tensor.sizes()));
      }
      if (members.groups[parameter->index]) continue;
      members.groups[parameter->index] = group;
      members.parameters.push_back(parameter);
    }
  }
  if (replica_->layout().shows_reduced_gradients()) return members;
  for (const ParameterState& parameter : replica_->parameters()) {
    if (members.groups[parameter.index] || !parameter.tensor.requires_grad()) continue;
    throw std::invalid_argument(fmt::format(
        "parameter \"{}\" is trainable, but not in the optimizer. With sharding, one optimizer "
        "takes them all: add it, in a group of its own if need be, or freeze it.",
        parameter.name));
  }
  return members;
}

Optimizer::State& Optimizer::state_of(ParameterState& parameter, const at::Tensor& weights) {
  auto& state = states_[&parameter];
  if (!state) state = std::make_unique<State>(weights);
  return *state;
}

std::vector<at::Tensor> Optimizer::gradients_to_unscale() {
  const Members all = members();
  BackwardCoordinator::of(replica_->group())->settle(*replica_);
  if (!replica_->layout().shows_reduced_gradients()) {
    return replica_->reducer().reduction(all.parameters).gradients;
  }
  std::vector<at::Tensor> gradients;
  gradients.reserve(all.parameters.size());
  for (const ParameterState* parameter : all.parameters) {
    gradients.push_back(parameter->tensor.grad());
  }
  return gradients;
}

// Clipping is one more division, which the fused step does for free.
std::optional<at::Tensor> Optimizer::divisor(const Members& members, const Reduction& reduction) {
  const double count = reduction.divisor;
  if (!options_.clip_norm) {
    return count == 1 ? std::nullopt : std::optional(at::full_like(reduction.found_inf, count));
  }
  std::map<std::pair<size_t, at::ScalarType>, std::vector<at::Tensor>> lists;
  for (const ParameterState* parameter : members.parameters) {
    const at::Tensor& gradient = reduction.gradients[parameter->index];
    if (!gradient.defined() || gradient.numel() == 0) continue;
    lists[{members.group_of(*parameter), gradient.scalar_type()}].push_back(gradient);
  }
  at::Tensor squares;
  for (const auto& [key, list] : lists) {
    const at::Tensor part = at::stack(at::_foreach_norm(list)).to(at::kDouble).square().sum();
    squares = squares.defined() ? squares + part : part;
  }
  if (!squares.defined()) squares = reduction.found_inf.new_zeros({}, at::kDouble);
  replica_->communicator().run(
      {detail::Collective::Kind::all_reduce, squares, squares, reduction.combine_squares},
      {.label = "the gradient norm"});
  // Each operator is a launch on a GPU, where the gradients are usually divided already.
  gradient_norm_ = (count == 1 ? squares.sqrt() : squares.sqrt() / count).to(at::kFloat);
  const at::Tensor clipping = ((gradient_norm_ + 1e-6) / *options_.clip_norm).clamp_min(1);
  return count == 1 ? clipping : clipping * count;
}

void Optimizer::update(const std::vector<ParameterState*>& parameters, const Members& members,
                       const Reduction& reduction, const std::optional<at::Tensor>& divisor) {
  std::vector<size_t> moments;
  moments.reserve(param_groups_.size());
  for (const auto& group : param_groups_) moments.push_back(moment_names(group.options()).size());

  std::map<std::pair<size_t, at::ScalarType>, Batch> batches;
  detail::MasterWeights masters;
  std::vector<at::Tensor> all_weights;
  // These include the parameters of which this rank has no shard, so that all ranks count alike.
  std::vector<at::Tensor> all_steps;
  for (ParameterState* parameter : parameters) {
    const size_t group = members.group_of(*parameter);
    const at::Tensor& weights =
        all_weights.emplace_back(replica_->layout().own_weights(*parameter));
    State& state = state_of(*parameter, weights);
    state.ensure_moments(moments[group], weights);
    all_steps.push_back(state.step);
    std::vector<at::Tensor> mirrors;
    if (weights.scalar_type() == at::kFloat && writes_mirrors(param_groups_[group].options()))
      mirrors = replica_->layout().take_mirrors(*parameter);
    if (weights.numel() == 0) continue;

    if (state.master.defined()) masters.add(state.master, weights);
    const at::Tensor& stepped = state.master.defined() ? state.master : weights;
    Batch& batch = batches[{group, stepped.scalar_type()}];
    batch.weights.push_back(stepped);
    batch.gradients.push_back(reduction.gradients[parameter->index]);
    batch.steps.push_back(state.step);
    batch.mirrors.push_back(std::move(mirrors));
    for (size_t index = 0; index < moments[group]; ++index) {
      batch.moments.at(index).push_back(state.moments[index]);
    }
  }

  masters.take_edits();
  at::_foreach_add_(all_steps, 1 - reduction.found_inf);
  for (auto& [key, batch] : batches) {
    batch.divisor = divisor;
    batch.found_inf = reduction.found_inf;
    apply(param_groups_[key.first].options(), batch);
  }
  masters.round_into_weights();
  for (size_t index = 0; index < parameters.size(); ++index) {
    replica_->layout().store(*parameters[index], all_weights[index]);
    // As after any in-place change, autograd then refuses a graph from before this step.
    parameters[index]->tensor.unsafeGetTensorImpl()->bump_version();
  }
}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode enable(true);
    loss = closure();
  }
  const detail::PlainOperators plain;
  const at::Tensor overflowed = std::exchange(overflowed_, {});
  const Members all = members();
  BackwardCoordinator::of(replica_->group())->settle(*replica_);
  if (replica_->reducer().open_form()) {
    throw std::invalid_argument(
        "step() came before the gradients were reduced. Run the last backward outside no_sync.");
  }
  Reduction reduction = replica_->reducer().reduction(all.parameters);
  if (overflowed.defined()) reduction.found_inf = at::maximum(reduction.found_inf, overflowed);
  std::vector<ParameterState*> used;
  for (ParameterState* parameter : all.parameters) {
    if (!reduction.gradients[parameter->index].defined()) continue;
    parameter->check_unchanged();
    used.push_back(parameter);
  }
  if (used.empty()) return loss;
  detail::widen_all(reduction.gradients);

  replica_->drift().compare_if_suspect(replica_->site());
  std::vector<double> rates;
  rates.reserve(param_groups_.size());
  for (const auto& group : param_groups_) rates.push_back(group.options().get_lr());
  replica_->layout().begin_step(rates);
  const std::optional<at::Tensor> scale = divisor(all, reduction);
  // Parameters that share memory are stepped one after the other, as LibTorch's optimizers do.
  for (const auto& list : detail::split_overlapping(used)) update(list, all, reduction, scale);
  replica_->reducer().after_step(used);
  replica_->layout().end_step();
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  BackwardCoordinator::of(replica_->group())->recover();
  replica_->reducer().zero_grad(set_to_none);
  torch::optim::Optimizer::zero_grad(set_to_none);
}

void Optimizer::checkpoint(Archive& archive) {
  const detail::PlainOperators plain;
  drop_restored_twins(param_groups_);
  archive.param_groups(*this);
  const Members all = members();
  detail::Layout& layout = replica_->layout();
  for (ParameterState* parameter : all.parameters) {
    Archive entry = archive.of_parameter(parameter->tensor);
    const auto names = moment_names(param_groups_[all.group_of(*parameter)].options());
    if (archive.loading()) {
      states_.erase(parameter);
      if (!entry.has("step") && (names.empty() || !entry.has(names[0]))) continue;
      if (parameter->bucket == nullptr) replica_->reducer().add_buckets({parameter});
    } else if (!states_.contains(parameter)) {
      continue;
    }
    const at::Tensor weights = layout.own_weights(*parameter);
    State& state = state_of(*parameter, weights);
    state.ensure_moments(names.size(), weights);
    // What the checkpoint lacks, such as a momentum that was not in use then, starts afresh.
    const auto transfer = [&](const std::string& name, const detail::TensorShard& shard) {
      if (!archive.loading() || entry.has(name)) entry.shard(name, shard);
    };
    transfer("step", {state.step});
    for (size_t index = 0; index < names.size(); ++index) {
      transfer(names[index], layout.shard_of_state(*parameter, state.moments[index]));
    }
    if (state.master.defined()) transfer("master", layout.shard_of_state(*parameter, state.master));
  }
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_serialization(); }
void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_serialization(); }

}  // namespace lockstep
