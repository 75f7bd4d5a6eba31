#include "classifiers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/models/mlp.h>
#include <lockstep/models/resnet.h>
#include <lockstep/models/vmamba.h>

namespace lockstep::trainer {
namespace {

using detail::Classifier;

models::VMambaOptions vmamba_options(const Config::Model& config) {
  models::VMambaOptions options;
  if (config.name != "vmamba") {
    options = models::vmamba_presets().at(config.name);
  } else if (config.family == "vanilla") {
    options = models::vmamba_presets().at("vanilla_vmamba_tiny");
    options.drop_path = 0;
  }
  options.width = config.width.value_or(options.width);
  options.depths = config.depths.value_or(options.depths);
  options.d_state = config.d_state.value_or(options.d_state);
  options.ssm_ratio = config.ssm_ratio.value_or(options.ssm_ratio);
  options.mlp_ratio = config.mlp_ratio.value_or(options.mlp_ratio);
  options.drop_path = config.drop_path.value_or(options.drop_path);
  return options;
}

// Grey images go in as three equal channels, so that the tensors are those of the published models.
template <class Model>
Classifier on_images(Model model, const std::string& head) {
  return {model.ptr(),
          [model](const at::Tensor& input) mutable {
            const at::Tensor images = input.dim() == 3 ? input.unsqueeze(1) : input;
            return model->forward(images.size(1) == 1 ? images.expand({-1, 3, -1, -1}) : images);
          },
          head};
}

Classifier build_ours(const Config& config, const ClassifierShape& shape) {
  const Config::Model& settings = config.model;
  const std::vector<int64_t>& input = shape.input;
  if (settings.name == "mlp") {
    models::Mlp mlp(models::MlpOptions{c10::multiply_integers(input), settings.hidden,
                                       shape.num_classes, settings.dropout});
    return {mlp.ptr(), [mlp](const at::Tensor& x) mutable { return mlp->forward(x); },
            fmt::format("layers.{}.", settings.hidden.size())};
  }
  if ((input.size() != 2 && input.size() != 3) ||
      std::min(input.back(), input[input.size() - 2]) < 4) {
    config.refuse("model.name",
                  fmt::format("{} takes images as [channels, height, width], at least 4 by 4, "
                              "but a sample is {}. Reshape the data, or use mlp.",
                              settings.name, input));
  }
  const int64_t channels = input.size() == 2 || input[0] == 1 ? 3 : input[0];
  if (settings.name.starts_with("resnet")) {
    const int depth = settings.name == "resnet18" ? 18 : 50;
    return on_images(models::ResNet(models::ResNetOptions{depth, shape.num_classes, channels}),
                     "fc.");
  }
  models::VMambaOptions options = vmamba_options(settings);
  options.num_classes = shape.num_classes;
  options.in_channels = channels;
  return on_images(models::VMamba(options), "classifier.head.");
}

}  // namespace

Classifier build_classifier(const Config& config, const ClassifierShape& shape,
                            const detail::ClassifierFactories& registered) {
  const at::ScalarType dtype = dtype_named(config.model.dtype);
  const auto found = registered.find(config.model.name);
  if (found == registered.end()) {
    const nn::WithoutStorage later(dtype);
    return build_ours(config, shape);
  }
  torch::manual_seed(config.seed);
  Classifier classifier = found->second(shape);
  if (dtype != at::kFloat) classifier.module->to(dtype);
  return classifier;
}

}  // namespace lockstep::trainer
