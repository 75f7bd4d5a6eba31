#include "forward_state.h"

#include <ATen/autocast_mode.h>
#include <fmt/format.h>

#include <lockstep/core/precision.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {
namespace {

at::ScalarType precision_on(c10::DeviceType type) {
  return at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type)
                                                 : at::kFloat;
}

}  // namespace

ForwardState::ForwardState(const torch::nn::Module& module, c10::Device device)
    : device_(device),
      random_(device),
      precisions_{precision_on(at::kCPU), precision_on(device.type())},
      buffers_(module) {
  for (const auto& [prefix, each] : nn::detail::modules_of(module)) {
    training_.emplace_back(each, each->is_training());
    for (const auto& item : each->named_parameters(/*recurse=*/false)) {
      const at::Tensor& tensor = item.value();
      parameters_.push_back({prefix + item.key(), tensor, tensor.requires_grad(),
                             SavedVersion(tensor), WriteMark(tensor)});
    }
  }
}

void ForwardState::after_forward() {
  for (Parameter& parameter : parameters_) {
    // An edit of a trainable weight is a clamp or the like, which may well be repeated.
    const WriteMark before = std::exchange(parameter.mark, WriteMark(parameter.tensor));
    const bool edited = before.storage == parameter.mark.storage && before != parameter.mark;
    if (edited && !parameter.requires_grad) {
      throw std::invalid_argument(fmt::format(
          "a recomputed block changes its frozen parameter \"{}\", and would do so twice. Register "
          "that tensor as a buffer.",
          parameter.name));
    }
    parameter.version = SavedVersion(parameter.tensor);
  }
}

// Exchanges the stored flags with the present ones.
void ForwardState::swap_flags() {
  auto training = training_;
  for (auto& [module, flag] : training_) flag = module->is_training();
  // `train` also sets the modules within, which come later in the list.
  for (const auto& [module, flag] : training) {
    if (module->is_training() != flag) module->train(flag);
  }
  const std::vector<Parameter> parameters = parameters_;
  for (Parameter& each : parameters_) each.requires_grad = each.tensor.requires_grad();
  for (const Parameter& each : parameters) {
    if (each.tensor.requires_grad() != each.requires_grad) {
      each.tensor.set_requires_grad(each.requires_grad);
    }
  }
}

void ForwardState::run(const std::function<void()>& forward) {
  for (const Parameter& parameter : parameters_) parameter.version.check();
  for (Parameter& parameter : parameters_) parameter.mark = WriteMark(parameter.tensor);
  const Scope buffers = buffers_.swap_in();
  RandomState present(device_);
  random_.restore();
  const nn::RowSeeds seeds(draws_);
  swap_flags();
  const Scope go_on(nullptr, [&](void*) {
    swap_flags();
    present.restore();
  });
  const at::AutoGradMode enable(true);
  const Autocast on_cpu(at::kCPU, precisions_[0]);
  const Autocast on_device(device_, precisions_[1]);
  forward();
  after_forward();
}

}  // namespace lockstep::detail
