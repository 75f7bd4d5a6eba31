// An optimizer only has to name its state, and to apply its formula to a batch of flat tensors.
#include <lockstep/core/optimizer.h>

namespace lockstep {
namespace {

using torch::optim::OptimizerOptions;

template <class Options>
const Options& as(const OptimizerOptions& options) {
  const auto* typed = dynamic_cast<const Options*>(&options);
  if (typed != nullptr) return *typed;
  throw std::invalid_argument("a parameter group has the options of another optimizer.");
}

std::unique_ptr<OptimizerOptions> copy_of(const OptimizerOptions& options) {
  return options.clone();
}

}  // namespace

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
