#include "first_use.h"

#include <future>

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <torch/autograd.h>

namespace lockstep::models::detail {
namespace {

// The gradients, and then the results.
Trial::Tensors outcome_of(const Trial::Operator& function, const Trial::Tensors& inputs,
                          c10::Device device) {
  Trial::Tensors moved;
  Trial::Tensors leaves;
  for (const at::Tensor& input : inputs) {
    moved.push_back(input.defined() ? input.detach().to(device) : input);
    if (input.defined() && input.requires_grad()) leaves.push_back(moved.back().requires_grad_());
  }
  Trial::Tensors results = function(moved);
  std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
  if (leaves.empty()) return results;
  TrialValues random;
  Trial::Tensors of_results;
  for (const at::Tensor& result : results)
    of_results.push_back(random.like(result, result.sizes(), false).to(device));
  Trial::Tensors all = torch::autograd::grad(results, leaves, of_results);
  all.insert(all.end(), results.begin(), results.end());
  return all;
}

}  // namespace

TrialValues::TrialValues() : generator_(at::detail::createCPUGenerator(0)) {}

at::Tensor TrialValues::operator()(at::IntArrayRef shape, at::ScalarType dtype,
                                   bool requires_grad) {
  return at::randn(shape, generator_, at::kFloat).to(dtype).requires_grad_(requires_grad);
}

at::Tensor TrialValues::like(const at::Tensor& model, at::IntArrayRef shape, bool requires_grad) {
  return model.defined() ? (*this)(shape, model.scalar_type(), requires_grad) : model;
}

void run_trial(std::string_view name, const Trial& trial, c10::Device device) {
  const Trial::Tensors expected = outcome_of(trial.reference, trial.inputs, at::kCPU);
  const Trial::Tensors found = outcome_of(trial.kernel, trial.inputs, device);
  for (size_t index = 0; index < expected.size(); ++index) {
    const at::Tensor reference = expected[index].to(at::kFloat);
    const double tolerance = expected[index].scalar_type() == at::kFloat ? 1e-4 : 2e-2;
    const auto error = (found[index].cpu() - reference).abs().max().item<double>();
    if (error <= tolerance * reference.abs().max().item<double>()) continue;
    throw std::runtime_error(fmt::format(
        "the kernel {} disagrees with its reference on {} in {} (result {} is off by {:.3g}). "
        "Please report this, with the GPU and the CUDA version.",
        name, device.str(), c10::toString(trial.inputs[0].scalar_type()), index, error));
  }
}

void check_at_first_use(std::string_view name, c10::Device device,
                        std::initializer_list<int64_t> variant,
                        const std::function<std::vector<Trial>(TrialValues&)>& trials) {
  if (!device.is_cuda()) return;
  static std::mutex mutex;
  static std::set<std::tuple<std::string_view, c10::DeviceIndex, std::vector<int64_t>>> checked;
  const std::tuple key(name, device.index(), std::vector(variant));
  const std::scoped_lock lock(mutex);
  if (checked.contains(key)) return;
  // A thread of its own has neither the caller's autocast and gradient mode, nor the hooks by which
  // activation checkpointing counts the tensors that are saved.
  std::async(std::launch::async, [&] {
    const c10::DeviceGuard on_device(device);
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    TrialValues random;
    for (const Trial& trial : trials(random)) run_trial(name, trial, device);
  }).get();
  checked.insert(key);
}

}  // namespace lockstep::models::detail
