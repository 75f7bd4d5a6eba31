// An optimizer only has to name its state, and to apply its formula to a batch of flat tensors.
#include <ATen/TensorIterator.h>

#include <lockstep/core/optim/adamw_kernel.h>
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

detail::AdamwStep numbers_of(const torch::optim::AdamWOptions& options, double step,
                             double divisor) {
  const auto [beta1, beta2] = options.betas();
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(divisor),
          narrow(1 - (options.lr() * options.weight_decay())),
          narrow(1 - beta1),
          narrow(beta2),
          narrow(1 - beta2),
          narrow(options.lr() / (1 - std::pow(beta1, step))),
          narrow(1 / std::sqrt(1 - std::pow(beta2, step))),
          narrow(options.eps())};
}

// `tensors` are the weights, the gradients, the two moments, and then the mirrors. TensorIterator
// spreads the work over LibTorch's threads.
void step_on_cpu(const detail::AdamwStep& step, const std::vector<at::Tensor>& tensors) {
  at::TensorIteratorConfig config;
  for (const at::Tensor& tensor : tensors) config.add_input(tensor);
  config.build().for_each([&](char** data, const int64_t* /*strides*/, int64_t count) {
    const std::span all(reinterpret_cast<float* const*>(data), tensors.size());
    detail::adamw_on_cpu(step, {all[0], all[1], all[2], all[3], all.subspan(4)}, count);
  });
}

}  // namespace

AdamW::AdamW(DistributedDataParallel& ddp, const ParameterGroups& parameters,
             const torch::optim::AdamWOptions& defaults, StepOptions options)
    : Optimizer(ddp, parameters, std::make_unique<torch::optim::AdamWOptions>(defaults), options) {
  // LibTorch's constructor knows which values make sense.
  const torch::optim::AdamW validation(std::vector<at::Tensor>(), defaults);
}

std::vector<std::string> AdamW::moment_names(const OptimizerOptions& options) const {
  std::vector<std::string> names{"exp_avg", "exp_avg_sq"};
  if (as<torch::optim::AdamWOptions>(options).amsgrad()) names.emplace_back("max_exp_avg_sq");
  return names;
}

bool AdamW::writes_mirrors(const OptimizerOptions& options) const {
  return !as<torch::optim::AdamWOptions>(options).amsgrad();
}

void AdamW::apply(const OptimizerOptions& options, const Batch& batch) const {
  const auto& adamw = as<torch::optim::AdamWOptions>(options);
  const at::Tensor& first = batch.weights.front();
  if (first.is_cpu() && first.scalar_type() == at::kFloat && !adamw.amsgrad()) {
    if (batch.found_inf.item<float>() != 0) return;
    const double divisor = batch.divisor ? batch.divisor->item<double>() : 1;
    for (size_t index = 0; index < batch.weights.size(); ++index) {
      std::vector tensors{batch.weights[index], batch.gradients[index], batch.moments[0][index],
                          batch.moments[1][index]};
      tensors.insert(tensors.end(), batch.mirrors[index].begin(), batch.mirrors[index].end());
      step_on_cpu(numbers_of(adamw, batch.steps[index].item<double>(), divisor), tensors);
    }
    return;
  }
  const auto [beta1, beta2] = adamw.betas();
  at::_fused_adamw_(batch.weights, batch.gradients, batch.moments[0], batch.moments[1],
                    batch.moments[2], batch.steps, adamw.lr(), beta1, beta2, adamw.weight_decay(),
                    adamw.eps(), adamw.amsgrad(), /*maximize=*/false, batch.divisor,
                    batch.found_inf);
}

SGD::SGD(DistributedDataParallel& ddp, const ParameterGroups& parameters,
         const torch::optim::SGDOptions& defaults, StepOptions options)
    : Optimizer(ddp, parameters, std::make_unique<torch::optim::SGDOptions>(defaults), options) {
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
