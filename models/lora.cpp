#include "lora.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::models {

Lora::Lora(torch::nn::Module& model, const LoraOptions& options)
    : scale_(options.alpha / static_cast<double>(options.rank)) {
  if (options.rank < 1 || options.targets.empty()) {
    throw std::invalid_argument("LoRA needs a rank of at least 1, and a target.");
  }
  std::set<std::string> unmatched(options.targets.begin(), options.targets.end());
  std::set<std::string> choices;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    auto* const layer = item.value()->as<nn::Linear>();
    if (layer == nullptr) continue;
    const std::string& name = item.key();
    choices.insert(name.substr(name.rfind('.') + 1));
    for (const std::string& target : options.targets) {
      if (target != "all-linear" && name != target && !name.ends_with("." + target)) continue;
      layers_.emplace(name, layer);
      unmatched.erase(target);
    }
  }
  if (!unmatched.empty()) {
    throw std::invalid_argument(
        fmt::format("the LoRA target \"{}\" matches no layer. Choose among: {}.",
                    *unmatched.begin(), fmt::join(choices, ", ")));
  }

  for (const at::Tensor& parameter : model.parameters()) parameter.set_requires_grad(false);
  for (const auto& [name, layer] : layers_) {
    nn::Linear down(layer->weight.size(1), options.rank, nn::LinearOptions{.bias = false});
    nn::Linear up(options.rank, layer->weight.size(0), nn::LinearOptions{false, nn::constant(0)});
    layer->register_module("lora_A", down);
    layer->register_module("lora_B", up);
    layer->adapter = [down, up, scale = scale_, disabled = disabled_](const at::Tensor& x) mutable {
      return *disabled > 0 ? at::Tensor() : up(down(x) * scale);
    };
  }
}

std::shared_ptr<void> Lora::disable() const {
  ++*disabled_;
  return {nullptr, [disabled = disabled_](void*) { --*disabled; }};
}

}  // namespace lockstep::models
