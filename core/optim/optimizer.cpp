// Puts a `FlatOptimizer` behind the interface of LibTorch's optimizers.
#include <lockstep/core/optim/flat_optimizer.h>

namespace lockstep {
namespace {

[[noreturn]] void refuse_serialization() {
  throw std::invalid_argument(
      "torch::save and torch::load cannot handle lockstep's optimizers, whose state may be spread "
      "over the ranks. Use lockstep::Checkpoints.");
}

// A program may add a group again after the resume that has brought it back.
void merge_repeated_group(std::vector<torch::optim::OptimizerParamGroup>& groups) {
  if (groups.size() < 2 || groups.back().params().empty()) return;
  const auto restored = std::find_if(groups.begin(), groups.end() - 1, [&](const auto& group) {
    return std::ranges::equal(group.params(), groups.back().params(), &at::Tensor::is_same);
  });
  if (restored == groups.end() - 1) return;
  groups.back().options().set_lr(restored->options().get_lr());
  restored->set_options(groups.back().options().clone());
  groups.pop_back();
}

}  // namespace

// The formula's methods are virtual, so this constructor can give only the parameters.
Optimizer::Optimizer(DistributedDataParallel& ddp, const ParameterGroups& parameters,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults, StepOptions options)
    : torch::optim::Optimizer(parameters.groups, std::move(defaults)) {
  std::vector<detail::FlatGroup> all;
  for (const auto& group : param_groups_) all.push_back({group.params()});
  flat_ = std::make_shared<detail::FlatOptimizer>(ddp.reducer(), all, options);
}

std::vector<detail::FlatGroup> Optimizer::flat_groups() {
  merge_repeated_group(param_groups_);
  std::vector<detail::FlatGroup> all;
  for (const auto& group : param_groups_) {
    const torch::optim::OptimizerOptions& options = group.options();
    all.push_back({group.params(), options.get_lr(), moment_names(options), writes_mirrors(options),
                   [this, &options](const Batch& batch) { apply(options, batch); }});
  }
  return all;
}

at::Tensor Optimizer::step(LossClosure closure) {
  const at::AutoGradMode enable(true);
  at::Tensor loss = closure ? closure() : at::Tensor();
  flat_->step(flat_groups());
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  flat_->zero_grad(set_to_none, [&] { torch::optim::Optimizer::zero_grad(set_to_none); });
}

const at::Tensor& Optimizer::gradient_norm() const { return flat_->gradient_norm; }

void Optimizer::checkpoint(Archive& archive) {
  merge_repeated_group(param_groups_);
  archive.param_groups(*this);
  const auto has = [&](const at::Tensor& parameter, const std::string& name) {
    return archive.of_parameter(parameter).has(name);
  };
  const auto transfer = [&](const at::Tensor& parameter, const std::string& name,
                            const detail::TensorShard& shard) {
    archive.of_parameter(parameter).shard(name, shard);
  };
  // A model that is not tracked is refused even before the first step.
  for (const auto& group : param_groups_) {
    for (const at::Tensor& parameter : group.params()) archive.of_parameter(parameter);
  }
  flat_->transfer_state({archive.loading(), has, transfer}, flat_groups());
}

void Optimizer::gather_state(const ProcessGroup& group, const StateSink& put) {
  const auto transfer = [&](const at::Tensor& parameter, const std::string& name,
                            const detail::TensorShard& shard) {
    put(parameter, name, detail::assemble(group, shard, parameter.is_complex()));
  };
  const auto has = [](const at::Tensor&, const std::string&) { return true; };
  flat_->transfer_state({/*is_loading=*/false, has, transfer}, flat_groups());
}

void Optimizer::scatter_state(const StateSource& get) {
  const auto has = [&](const at::Tensor& parameter, const std::string& name) {
    return get(parameter, name).defined();
  };
  const auto transfer = [&](const at::Tensor& parameter, const std::string& name,
                            const detail::TensorShard& shard) {
    if (shard.values.numel() > 0) shard.copy_from(get(parameter, name));
  };
  flat_->transfer_state({/*is_loading=*/true, has, transfer}, flat_groups());
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_serialization(); }
void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_serialization(); }

}  // namespace lockstep
