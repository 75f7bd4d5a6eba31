#include "models.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/tasks/common/grey_images.h>
#include <lockstep/trainer/tasks/common/vmamba_keys.h>

namespace lockstep::trainer::classify {
namespace {

int64_t channels_of(const Context& context, const std::vector<int64_t>& input) {
  if ((input.size() != 2 && input.size() != 3) ||
      std::min(input.back(), input[input.size() - 2]) < 4) {
    context.config().refuse(
        "model.name",
        fmt::format("this model takes images as [channels, height, width], at least 4 by 4, "
                    "but a sample is {}. Reshape the data, or use mlp.",
                    input));
  }
  return model_channels(input.size() == 2 ? 1 : input[0]);
}

template <class Module>
Model on_images(const Context& context, Module module, const std::string& head) {
  const auto forward = [module](const at::Tensor& input) mutable {
    return module->forward(in_colour(input.dim() == 3 ? input.unsqueeze(1) : input));
  };
  return {module.ptr(), forward, head, nn::seeded_weights(*module, context.seed())};
}

class MlpFactory final : public ModelFactory {
 public:
  void declare(Keys& keys) override {
    keys.add("model.hidden", &hidden_).at_least(1).at_most(1e6).fixed().saved_with_weights();
    keys.add("model.dropout", &dropout_).at_least(0).below(1);
  }

  Model build(Context& context, const ClassifierShape& shape) override {
    const nn::WithoutStorage later(context.dtype());
    models::Mlp mlp(models::MlpOptions{c10::multiply_integers(shape.input), hidden_,
                                       shape.num_classes, dropout_});
    return {mlp.ptr(), [mlp](const at::Tensor& x) mutable { return mlp->forward(x); },
            fmt::format("layers.{}.", hidden_.size()), nn::seeded_weights(*mlp, context.seed())};
  }

 private:
  std::vector<int64_t> hidden_ = {256, 256};
  double dropout_ = 0;
};

class ResNetFactory final : public ModelFactory {
 public:
  explicit ResNetFactory(int depth) : depth_(depth) {}

  Model build(Context& context, const ClassifierShape& shape) override {
    const nn::WithoutStorage later(context.dtype());
    const models::ResNetOptions options{depth_, shape.num_classes,
                                        channels_of(context, shape.input)};
    return on_images(context, models::ResNet(options), "fc.");
  }

 private:
  int depth_;
};

class VMambaFactory final : public ModelFactory {
 public:
  /// Without a preset, `model.family` chooses one.
  explicit VMambaFactory(std::optional<models::VMambaOptions> preset)
      : preset_(std::move(preset)) {}

  void declare(Keys& keys) override {
    if (!preset_)
      keys.add("model.family", &family_).one_of({"v2", "vanilla"}).fixed().saved_with_weights();
    keys_.declare(keys);
  }

  Model build(Context& context, const ClassifierShape& shape) override {
    models::VMambaOptions options = preset_.value_or(models::VMambaOptions());
    if (family_ == "vanilla") {
      options = models::vmamba_presets().at("vanilla_vmamba_tiny");
      options.drop_path = 0;
    }
    options = keys_.applied_to(options);
    if (options.depths.empty() || options.depths.size() > 8)
      context.config().refuse("model.depths", "give from 1 to 8 stages, as in [2, 2, 8, 2].");
    options.num_classes = shape.num_classes;
    options.in_channels = channels_of(context, shape.input);
    const nn::WithoutStorage later(context.dtype());
    Model model = on_images(context, models::VMamba(options), "classifier.");
    // The backbone of a detector has a norm after each stage, and no classifier.
    model.rename = [](io::TensorFile file) {
      std::erase_if(file.tensors, [&](const auto& entry) {
        if (entry.first.starts_with("outnorm")) file.left_out.push_back(entry.first);
        return entry.first.starts_with("outnorm");
      });
      return file;
    };
    return model;
  }

 private:
  std::optional<models::VMambaOptions> preset_;
  std::optional<std::string> family_;
  VMambaKeys keys_;
};

}  // namespace

void register_models(Trainer& trainer) {
  trainer.register_model<MlpFactory>("mlp");
  trainer.register_model<ResNetFactory>("resnet18", "classify", 18);
  trainer.register_model<ResNetFactory>("resnet50", "classify", 50);
  trainer.register_model<VMambaFactory>("vmamba", "classify", std::nullopt);
  for (const auto& [name, preset] : models::vmamba_presets())
    trainer.register_model<VMambaFactory>(name, "classify", preset);
}

}  // namespace lockstep::trainer::classify
