#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/layers.h>

namespace lockstep::models {

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 8;
  /// As in PEFT: a layer is adapted if its name is one of these, or ends in a dot and one of these.
  /// "all-linear" takes every one.
  std::vector<std::string> targets = {"q_proj", "v_proj"};
  /// On an adapter's input, in training.
  double dropout = 0;
  /// Gives each target the frozen `lora_A_start` and `lora_B_start` too, for `as_started`.
  bool keeps_start = false;
};

/// Low-rank adapters (Hu et al., arXiv 2106.09685) on a model's lockstep::nn::Linear layers.
class LOCKSTEP_API Lora {
 public:
  /// Freezes the model, and gives each target the children `lora_A` and `lora_B`. They add nothing
  /// at first. Throws if a target matches no layer.
  Lora(torch::nn::Module& model, const LoraOptions& options);

  /// The adapted layers, by name.
  const std::map<std::string, nn::LinearImpl*>& layers() const { return layers_; }
  /// What multiplies B·A.
  double scale() const { return scale_; }

  /// While the result lives, the model is the one without adapters.
  [[nodiscard]] std::shared_ptr<void> disable() const;
  /// The same, or with `keeps_start` the model with those frozen adapters.
  [[nodiscard]] std::shared_ptr<void> as_started() const;

 private:
  /// How many scopes of each kind there are.
  struct Switches {
    int disabled = 0;
    int as_started = 0;
  };

  double scale_;
  std::map<std::string, nn::LinearImpl*> layers_;
  std::shared_ptr<Switches> switches_ = std::make_shared<Switches>();
};

}  // namespace lockstep::models
