#include "optimizer.h"

#include <fmt/format.h>

#include <lockstep/core/autograd.h>
#include <lockstep/core/reducer.h>

namespace lockstep {
namespace {

using detail::Slot;
using torch::optim::OptimizerOptions;

// This rank's run of the reduced gradient, or an undefined tensor if there is none.
at::Tensor own_gradient(const Slot& slot) {
  if (slot.bucket == nullptr) return {};
  if (slot.bucket->sharding == Sharding::none) {
    // `.grad` is the user's to clip, drop or replace.
    const at::Tensor& gradient = slot.parameter.grad();
    if (!gradient.defined()) return {};
    if (!slot.is_home(gradient)) {
      slot.parameter.mutable_grad() = slot.view(slot.bucket->gradients).copy_(gradient);
    }
  } else if (!slot.reduced) {
    return {};
  }
  return slot.own(slot.bucket->own_gradients);
}

template <class Options>
const Options& as(const OptimizerOptions& options) {
  const auto* typed = dynamic_cast<const Options*>(&options);
  if (typed != nullptr) return *typed;
  throw std::invalid_argument("a parameter group has the options of another optimizer.");
}

std::unique_ptr<OptimizerOptions> copy_of(const OptimizerOptions& options) {
  return options.clone();
}

[[noreturn]] void refuse_serialization() {
  throw std::invalid_argument(
      "torch::save and torch::load cannot handle lockstep's optimizers, whose state may be spread "
      "over the ranks. Use lockstep::Checkpoints.");
}

}  // namespace

struct Optimizer::State {
  explicit State(const Slot& slot) {
    const at::Tensor weights = slot.own_weights();
    step = weights.new_zeros({}, at::kFloat);
    if (weights.itemsize() == 2) master = weights.to(at::kFloat);
    weights_version = slot.parameter._version();
  }

  /// What the fused step changes: the weights themselves, or their master.
  at::Tensor stepped(const Slot& slot, const at::Tensor& weights) {
    if (!master.defined()) return weights;
    const bool replaced = address != weights.const_data_ptr();
    if (replaced || weights_version != slot.parameter._version()) {
      // Where somebody has written other values, those win.
      master = at::where(master.to(slot.dtype) == weights, master, weights.to(at::kFloat));
    }
    address = weights.const_data_ptr();
    return master;
  }

  void ensure_moments(size_t count, const at::Tensor& like) {
    while (moments.size() < count) moments.push_back(at::zeros_like(like));
  }

  at::Tensor step;
  std::vector<at::Tensor> moments;
  at::Tensor master;
  const void* address = nullptr;
  int64_t weights_version = 0;
};

struct Optimizer::Plan {
  std::map<std::pair<size_t, at::ScalarType>, Batch> batches;
  std::vector<const Slot*> slots;
  /// Also of the parameters of which this rank has no run, so that all ranks count alike.
  std::vector<at::Tensor> steps;
  std::vector<at::Tensor> masters;
  std::vector<at::Tensor> rounded_weights;
};

Optimizer::Optimizer(DistributedDataParallel& ddp, const ParameterGroups& parameters,
                     std::unique_ptr<OptimizerOptions> defaults, StepOptions options)
    : torch::optim::Optimizer(parameters.groups, std::move(defaults)),
      reducer_(ddp.reducer()),
      options_(options) {
  if (options.clip_norm && !(*options.clip_norm > 0)) {
    throw std::invalid_argument("clip_norm must be positive. Leave it unset for no clipping.");
  }
  for_each_slot([](size_t, Slot&) {});
  reducer_->health().allow(detail::Health::Policy::skip);
}

Optimizer::~Optimizer() = default;

template <class Visit>
void Optimizer::for_each_slot(const Visit& visit) {
  std::vector<bool> seen(reducer_->slots().size());
  for (size_t group = 0; group < param_groups_.size(); ++group) {
    for (const at::Tensor& parameter : param_groups_[group].params()) {
      Slot* const slot = detail::slot_of(parameter);
      if (slot == nullptr || &slot->reducer != reducer_.get()) {
        throw std::invalid_argument(
            fmt::format("a parameter of shape {} is not in the model of this optimizer's "
                        "DistributedDataParallel, or that has ended. Register it before attaching.",
                        parameter.sizes()));
      }
      if (!seen[slot->index]) visit(group, *slot);
      seen[slot->index] = true;
    }
  }
  if (reducer_->sharding() == Sharding::none) return;
  for (const Slot& slot : reducer_->slots()) {
    if (seen[slot.index] || !slot.parameter.requires_grad()) continue;
    throw std::invalid_argument(fmt::format(
        "parameter \"{}\" is trainable, but not in the optimizer. With sharding, one optimizer "
        "takes them all: add it, in a group of its own if need be, or freeze it.",
        slot.name));
  }
}

std::vector<at::Tensor> Optimizer::own_gradients() {
  std::vector<at::Tensor> gradients;
  for_each_slot([&](size_t, const Slot& slot) { gradients.push_back(own_gradient(slot)); });
  return gradients;
}

Optimizer::Plan Optimizer::plan() {
  Plan plan;
  std::vector<size_t> moments;
  for (const auto& group : param_groups_) moments.push_back(moment_names(group.options()).size());
  for_each_slot([&](size_t group, const Slot& slot) {
    if (slot.bucket == nullptr) return;
    // Even without a gradient, a parameter that was loaded has to get back into its bucket.
    const at::Tensor weights = slot.own_weights();
    const at::Tensor gradient = own_gradient(slot);
    if (!gradient.defined()) return;
    auto& state = states_[&slot];
    if (!state) state = std::make_unique<State>(slot);
    const at::Tensor stepped = state->stepped(slot, weights);
    state->ensure_moments(moments[group], stepped);
    plan.slots.push_back(&slot);
    plan.steps.push_back(state->step);
    if (weights.numel() == 0) return;

    Batch& batch = plan.batches[{group, stepped.scalar_type()}];
    batch.weights.push_back(stepped);
    batch.gradients.push_back(gradient.to(stepped.scalar_type()));
    batch.steps.push_back(state->step);
    for (size_t index = 0; index < moments[group]; ++index) {
      batch.moments.at(index).push_back(state->moments[index]);
    }
    if (!state->master.defined()) return;
    plan.masters.push_back(state->master);
    plan.rounded_weights.push_back(weights);
  });
  return plan;
}

std::optional<at::Tensor> Optimizer::divisor(const Plan& plan) {
  const at::Tensor& scalar = reducer_->health().found_inf();
  const int64_t count = reducer_->undivided_by();
  if (!options_.clip_norm) {
    return count == 1 ? std::nullopt : std::optional(at::full_like(scalar, count));
  }
  const at::Tensor squares = scalar.new_zeros({}, at::kDouble);
  for (const auto& [key, batch] : plan.batches) {
    squares.add_(at::stack(at::_foreach_norm(batch.gradients)).to(at::kDouble).square().sum());
  }
  // Unsharded, every rank has the whole norm, but ranks with other thread counts round differently.
  const Reduce op = reducer_->sharding() == Sharding::none ? Reduce::max : Reduce::sum;
  reducer_->group().communicator().run({detail::Collective::Kind::all_reduce, squares, squares, op},
                                       {.label = "the gradient norm"});
  gradient_norm_ = (squares.sqrt() / count).to(at::kFloat);
  return ((gradient_norm_ + 1e-6) / *options_.clip_norm).clamp_min(1) * count;
}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode enable(true);
    loss = closure();
  }
  if (reducer_->accumulating()) {
    throw std::invalid_argument(
        "step() came before the gradients were reduced. Run the last backward outside no_sync.");
  }
  const at::NoGradGuard no_grad;
  reducer_->release_blocks();
  Plan todo = plan();
  if (todo.slots.empty()) return loss;

  const at::Tensor& found_inf = reducer_->health().found_inf();
  const auto scale = divisor(todo);
  at::_foreach_add_(todo.steps, 1 - found_inf);
  for (auto& [key, batch] : todo.batches) {
    batch.divisor = scale;
    batch.found_inf = found_inf;
    apply(param_groups_[key.first].options(), batch);
  }
  if (!todo.masters.empty()) at::_foreach_copy_(todo.rounded_weights, todo.masters);
  for (const Slot* slot : todo.slots) {
    // As after any in-place change, autograd refuses a graph from before this step.
    slot->parameter.unsafeGetTensorImpl()->bump_version();
    states_[slot]->weights_version = slot->parameter._version();
  }
  if (reducer_->sharding() != Sharding::none) {
    reducer_->discard();
    reducer_->share_weights();
  }
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  torch::optim::Optimizer::zero_grad(set_to_none);
  if (reducer_->sharding() != Sharding::none || reducer_->accumulating()) reducer_->discard();
}

void Optimizer::checkpoint(Archive& archive) {
  const at::NoGradGuard no_grad;
  detail::checkpoint_rates(archive, *this);
  for_each_slot([&](size_t group, Slot& slot) {
    Archive entry = archive.of_parameter(slot.parameter);
    const auto names = moment_names(param_groups_[group].options());
    if (archive.loading()) {
      states_.erase(&slot);
      if (!entry.has("step") && (names.empty() || !entry.has(names[0]))) return;
      if (slot.bucket == nullptr) reducer_->add_buckets({&slot});
      states_[&slot] = std::make_unique<State>(slot);
    }
    if (!states_.contains(&slot)) return;
    State& state = *states_[&slot];
    state.ensure_moments(names.size(), state.master.defined() ? state.master : slot.own_weights());
    // What the checkpoint lacks, such as a momentum that was not in use then, starts afresh.
    const auto transfer = [&](const std::string& name, const detail::Part& part) {
      if (!archive.loading() || entry.has(name)) entry.part(name, part);
    };
    transfer("step", {state.step});
    for (size_t index = 0; index < names.size(); ++index) {
      transfer(names[index], slot.part(state.moments[index]));
    }
    if (state.master.defined()) transfer("master", slot.part(state.master));
  });
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_serialization(); }
void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_serialization(); }

AdamW::AdamW(DistributedDataParallel& ddp, const ParameterGroups& parameters,
             const torch::optim::AdamWOptions& defaults, StepOptions options)
    : Optimizer(ddp, parameters, copy_of(defaults), options) {
  // LibTorch's constructor knows which values make sense.
  const torch::optim::AdamW validation(std::vector<at::Tensor>(), defaults);
}

std::vector<std::string> AdamW::moment_names(const OptimizerOptions& options) const {
  std::vector<std::string> names{"exp_avg", "exp_avg_sq"};
  if (as<torch::optim::AdamWOptions>(options).amsgrad()) names.emplace_back("max_exp_avg_sq");
  return names;
}

void AdamW::apply(const OptimizerOptions& options, const Batch& batch) const {
  const auto& adamw = as<torch::optim::AdamWOptions>(options);
  const auto [beta1, beta2] = adamw.betas();
  at::_fused_adamw_(batch.weights, batch.gradients, batch.moments[0], batch.moments[1],
                    batch.moments[2], batch.steps, adamw.lr(), beta1, beta2, adamw.weight_decay(),
                    adamw.eps(), adamw.amsgrad(), /*maximize=*/false, batch.divisor,
                    batch.found_inf);
}

SGD::SGD(DistributedDataParallel& ddp, const ParameterGroups& parameters,
         const torch::optim::SGDOptions& defaults, StepOptions options)
    : Optimizer(ddp, parameters, copy_of(defaults), options) {
  const torch::optim::SGD validation(std::vector<at::Tensor>(), defaults);
}

std::vector<std::string> SGD::moment_names(const OptimizerOptions& options) const {
  const auto& sgd = as<torch::optim::SGDOptions>(options);
  // Dampening treats the first step apart, and the host does not know whether that was skipped.
  if (sgd.dampening() != 0) {
    throw std::invalid_argument("lockstep::SGD has no dampening. Use torch::optim::SGD for that.");
  }
  if (sgd.momentum() == 0) return {};
  return {"momentum_buffer"};
}

void SGD::apply(const OptimizerOptions& options, const Batch& batch) const {
  const auto& sgd = as<torch::optim::SGDOptions>(options);
  at::_fused_sgd_(batch.weights, batch.gradients, batch.moments[0], sgd.weight_decay(),
                  sgd.momentum(), sgd.lr(), /*dampening=*/0, sgd.nesterov(), /*maximize=*/false,
                  /*is_first_step=*/false, batch.divisor, batch.found_inf);
}

}  // namespace lockstep
