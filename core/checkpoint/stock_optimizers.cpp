// LibTorch's optimizers and schedulers in a checkpoint. Their own serialisation goes by position,
// and ours by name. The names are PyTorch's, which lockstep's optimizers use as well.
#include <torch/optim.h>

#include <lockstep/core/optimizer.h>

namespace lockstep {
namespace {

namespace optim = torch::optim;

// A tensor of the parameter's shape, which the optimizer may or may not have made yet.
void moment(Archive& archive, const char* name, at::Tensor& tensor, const at::Tensor& parameter) {
  if (archive.loading() && archive.has(name)) tensor = at::zeros_like(parameter);
  archive.field(name, tensor);
}

// Returns false if the optimizer is not an `Optimizer`.
template <class Optimizer, class State>
bool transfer_as(Archive& archive, optim::Optimizer& optimizer) {
  if (dynamic_cast<Optimizer*>(&optimizer) == nullptr) return false;
  std::set<const void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      void* const key = parameter.unsafeGetTensorImpl();
      if (!seen.insert(key).second) continue;
      Archive entry = archive.of_parameter(parameter);
      constexpr bool kCounts = requires(State state) { state.step(); };
      if (archive.loading()) {
        optimizer.state().erase(key);
        if (!entry.has(kCounts ? "step" : "momentum_buffer")) continue;
        optimizer.state()[key] = std::make_unique<State>();
      }
      if (optimizer.state().count(key) == 0) continue;
      auto& state = static_cast<State&>(*optimizer.state()[key]);
      if constexpr (kCounts) {
        at::Tensor step = at::scalar_tensor(state.step(), at::kLong);
        entry.field("step", step);
        state.step(step.item<int64_t>());
      }
#define LOCKSTEP_MOMENT(name) \
  if constexpr (requires { state.name(); }) moment(entry, #name, state.name(), parameter)
      LOCKSTEP_MOMENT(exp_avg);
      LOCKSTEP_MOMENT(exp_avg_sq);
      LOCKSTEP_MOMENT(max_exp_avg_sq);
      LOCKSTEP_MOMENT(momentum_buffer);
      LOCKSTEP_MOMENT(square_avg);
      LOCKSTEP_MOMENT(grad_avg);
      LOCKSTEP_MOMENT(sum);
#undef LOCKSTEP_MOMENT
    }
  }
  return true;
}

template <class Tensors>
void history(Archive& archive, const std::string& name, Tensors& tensors) {
  at::Tensor stacked;
  if (!archive.loading() && !tensors.empty()) {
    stacked = at::stack(std::vector<at::Tensor>(tensors.begin(), tensors.end()));
  }
  archive.field(name, stacked);
  if (!archive.loading() || !stacked.defined()) return;
  for (const at::Tensor& tensor : stacked.unbind()) tensors.push_back(tensor.clone());
}

// LBFGS keeps one state for all its parameters, under the first. `al` is only scratch space.
void transfer_lbfgs(Archive& archive, optim::LBFGS& optimizer) {
  const at::Tensor& first = optimizer.param_groups().at(0).params().at(0);
  void* const key = first.unsafeGetTensorImpl();
  if (archive.loading()) optimizer.state().erase(key);
  if (archive.loading() ? !archive.has("n_iter") : optimizer.state().count(key) == 0) return;
  if (archive.loading()) optimizer.state()[key] = std::make_unique<optim::LBFGSParamState>();
  auto& state = static_cast<optim::LBFGSParamState&>(*optimizer.state()[key]);
  archive.field("func_evals", state.func_evals());
  archive.field("n_iter", state.n_iter());
  archive.field("t", state.t());
  archive.field("prev_loss", state.prev_loss());
  archive.field("d", state.d());
  archive.field("H_diag", state.H_diag());
  archive.field("prev_flat_grad", state.prev_flat_grad());
  history(archive, "old_dirs", state.old_dirs());
  history(archive, "old_stps", state.old_stps());
  history(archive, "ro", state.ro());
  if (!archive.loading()) return;
  // A run may move between a GPU and the CPU.
  const auto move = [&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.to(first.device());
  };
  for (auto* tensors : {&state.old_dirs(), &state.old_stps(), &state.ro()}) {
    std::ranges::for_each(*tensors, move);
  }
  for (at::Tensor* tensor : {&state.d(), &state.prev_flat_grad()}) move(*tensor);
  if (state.H_diag().defined() && state.H_diag().dim() > 0) move(state.H_diag());
}

// add_param_group refuses only parameters that have state, so a program that adds a restored group
// again would step it twice. SGD without momentum has no state, and ignores an empty one.
void guard_restored_groups(optim::Optimizer& optimizer, size_t first) {
  for (size_t index = first; index < optimizer.param_groups().size(); ++index) {
    const auto& group = optimizer.param_groups()[index];
    const auto* const sgd = dynamic_cast<const optim::SGDOptions*>(&group.options());
    if (sgd == nullptr || sgd->momentum() != 0) continue;
    for (const at::Tensor& parameter : group.params()) {
      optimizer.state()[parameter.unsafeGetTensorImpl()] = std::make_unique<optim::SGDParamState>();
    }
  }
}

// `step_count_` is protected, so it is reached through a pointer to a member.
struct SchedulerAccess : optim::LRScheduler {
  static constexpr auto kStepCount = &SchedulerAccess::step_count_;
};

}  // namespace

// This scheduler's state is private, and it has no `save`. An explicit instantiation is the one
// place where C++ may name a private member.
namespace detail {

using Plateau = optim::ReduceLROnPlateauScheduler;
void transfer_plateau(Archive& archive, Plateau& scheduler);

template <auto kBest, auto kBadEpochs, auto kCooldown, auto kEpoch>
struct PlateauAccess {
  friend void transfer_plateau(Archive& archive, Plateau& scheduler) {
    archive.field("best", scheduler.*kBest);
    archive.field("num_bad_epochs", scheduler.*kBadEpochs);
    archive.field("cooldown_counter", scheduler.*kCooldown);
    archive.field("last_epoch", scheduler.*kEpoch);
  }
};
template struct PlateauAccess<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                              &Plateau::last_epoch>;

}  // namespace detail

void Archive::transfer(const std::string& name, optim::ReduceLROnPlateauScheduler& scheduler) {
  Archive inner = within(name);
  detail::transfer_plateau(inner, scheduler);
}

void Archive::transfer(const std::string& name, optim::Optimizer& optimizer) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) return field(name, *ours);
  Archive inner = within(name);
  const size_t built = optimizer.param_groups().size();
  inner.param_groups(optimizer);
  if (auto* lbfgs = dynamic_cast<optim::LBFGS*>(&optimizer)) return transfer_lbfgs(inner, *lbfgs);
  if (transfer_as<optim::AdamW, optim::AdamWParamState>(inner, optimizer) ||
      transfer_as<optim::Adam, optim::AdamParamState>(inner, optimizer) ||
      transfer_as<optim::SGD, optim::SGDParamState>(inner, optimizer) ||
      transfer_as<optim::RMSprop, optim::RMSpropParamState>(inner, optimizer) ||
      transfer_as<optim::Adagrad, optim::AdagradParamState>(inner, optimizer)) {
    guard_restored_groups(optimizer, built);
    return;
  }
  throw std::invalid_argument("lockstep does not know the state of the optimizer \"" + name +
                              "\". Give it a method `void checkpoint(lockstep::Archive&)`.");
}

void Archive::transfer(const std::string& name, optim::LRScheduler& scheduler) {
  within(name).field("step", scheduler.*SchedulerAccess::kStepCount);
}

}  // namespace lockstep
