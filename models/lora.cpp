#include "lora.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/models/dropout.h>

namespace lockstep::models {
namespace {

struct Adapter {
  at::Tensor operator()(const at::Tensor& x) const { return up->forward(down->forward(x) * scale); }

  std::shared_ptr<nn::LinearImpl> down;
  std::shared_ptr<nn::LinearImpl> up;
  double scale;
};

}  // namespace

Lora::Lora(torch::nn::Module& model, const LoraOptions& options)
    : scale_(options.alpha / static_cast<double>(options.rank)) {
  if (options.rank < 1 || options.targets.empty() ||
      !(options.dropout >= 0 && options.dropout < 1)) {
    throw std::invalid_argument(
        "LoRA needs a rank of at least 1, a target, and a dropout from 0 to below 1.");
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
    const auto add = [&](const std::string& suffix) {
      return Adapter{
          layer->register_module("lora_A" + suffix, nn::Linear(layer->weight.size(1), options.rank,
                                                               nn::LinearOptions{.bias = false})),
          layer->register_module("lora_B" + suffix,
                                 nn::Linear(options.rank, layer->weight.size(0),
                                            nn::LinearOptions{false, nn::constant(0)})),
          scale_};
    };
    const Adapter trained = add("");
    std::optional<Adapter> start;
    if (options.keeps_start) {
      start = add("_start");
      for (const auto& part : {start->down, start->up}) part->weight.set_requires_grad(false);
    }
    layer->adapter = [trained, start, p = options.dropout,
                      switches = switches_](const at::Tensor& x) {
      if (switches->disabled > 0) return at::Tensor();
      if (switches->as_started > 0) return start ? (*start)(x) : at::Tensor();
      return trained(models::dropout(x, p, trained.down->is_training()));
    };
  }
}

std::shared_ptr<void> Lora::disable() const {
  ++switches_->disabled;
  return {nullptr, [switches = switches_](void*) { --switches->disabled; }};
}

std::shared_ptr<void> Lora::as_started() const {
  ++switches_->as_started;
  return {nullptr, [switches = switches_](void*) { --switches->as_started; }};
}

}  // namespace lockstep::models
