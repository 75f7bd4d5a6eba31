#include "models.h"

#include <ranges>

#include <lockstep/models/upernet.h>
#include <lockstep/models/vm_unet.h>
#include <lockstep/trainer/tasks/common/grey_images.h>
#include <lockstep/trainer/tasks/common/vmamba_keys.h>
#include <lockstep/trainer/tasks/segment/published.h>

namespace lockstep::trainer::segment {
namespace {

template <class Module>
Model model_of(Context& context, Module module, decltype(&for_vm_unet) rename) {
  Model model{
      .module = module.ptr(),
      .forward = [module](const at::Tensor& x) mutable { return module->forward(in_colour(x)); },
      .weights = nn::seeded_weights(*module, context.seed())};
  model.rename = [&context, model, rename](io::TensorFile file) {
    return rename(context, model, std::move(file));
  };
  return model;
}

void check_stages(const Context& context, const std::vector<int64_t>& depths) {
  if (depths.size() < 2 || depths.size() > 8)
    context.config().refuse("model.depths", "give from 2 to 8 stages, as in [2, 2, 2, 2].");
}

class VmUnetFactory final : public ModelFactory {
 public:
  void declare(Keys& keys) override {
    for (const Key& key :
         {keys.add("model.width", &options_.width).at_least(4).at_most(4096),
          keys.add("model.depths", &options_.depths).at_least(1).at_most(1000),
          keys.add("model.decoder_depths", &options_.decoder_depths).at_least(1).at_most(1000),
          keys.add("model.d_state", &options_.d_state).at_least(1).at_most(256)})
      key.fixed().saved_with_weights();
    keys.add("model.drop_path", &options_.drop_path).at_least(0).below(1);
  }

  Model build(Context& context, const ClassifierShape& shape) override {
    check_stages(context, options_.depths);
    if (options_.decoder_depths.size() != options_.depths.size())
      context.config().refuse("model.decoder_depths", "give as many stages as model.depths has.");
    if (options_.width % 4 != 0) context.config().refuse("model.width", "give a multiple of 4.");
    options_.num_classes = shape.num_classes;
    options_.in_channels = model_channels(shape.input[0]);
    const nn::WithoutStorage later(context.dtype());
    return model_of(context, models::VmUnet(options_), for_vm_unet);
  }

 private:
  models::VmUnetOptions options_;
};

class UperNetFactory final : public ModelFactory {
 public:
  void declare(Keys& keys) override {
    const auto presets = std::views::keys(models::vmamba_presets());
    for (const Key& key :
         {keys.add("model.backbone", &backbone_).one_of({presets.begin(), presets.end()}),
          keys.add("model.head_channels", &options_.channels).at_least(2).at_most(4096)})
      key.fixed().saved_with_weights();
    backbone_keys_.declare(keys);
    keys.add("model.dropout", &options_.dropout).at_least(0).below(1);
  }

  Model build(Context& context, const ClassifierShape& shape) override {
    options_.backbone = backbone_keys_.applied_to(models::vmamba_presets().at(backbone_));
    options_.backbone.in_channels = model_channels(shape.input[0]);
    check_stages(context, options_.backbone.depths);
    const Config& config = context.config();
    if (context.trains() && context.group().device().is_cuda() &&
        config.get<bool>("train.deterministic")) {
      config.refuse(
          "train.deterministic",
          "UPerNet resizes and pools its maps, and LibTorch has no deterministic backward "
          "for those on a GPU. Turn this off, or train vm_unet.");
    }
    const int64_t batch = config.get<int64_t>("train.batch_size");
    const int64_t at_once =
        config.get<std::optional<int64_t>>("train.micro_batch_size").value_or(batch);
    if (context.trains() && !context.resumes() && !config.get<bool>("model.freeze_batch_norm") &&
        std::min(batch, at_once * context.group().size()) < 2) {
      config.refuse(batch < 2 ? "train.batch_size" : "train.micro_batch_size",
                    "UPerNet pools a map to one pixel, where BatchNorm needs two images at once. "
                    "Raise this, or set model.freeze_batch_norm.");
    }
    options_.num_classes = shape.num_classes;
    const nn::WithoutStorage later(context.dtype());
    models::UperNet module(options_);
    Model model = model_of(context, module, for_upernet);
    model.forward_with_auxiliary = [module](const at::Tensor& x) mutable {
      return module->forward_with_auxiliary(in_colour(x));
    };
    return model;
  }

 private:
  models::UperNetOptions options_;
  std::string backbone_ = "vmamba_tiny_s1l8";
  VMambaKeys backbone_keys_;
};

}  // namespace

void register_models(Trainer& trainer) {
  trainer.register_model<VmUnetFactory>("vm_unet", "segment");
  trainer.register_model<UperNetFactory>("upernet", "segment");
}

}  // namespace lockstep::trainer::segment
