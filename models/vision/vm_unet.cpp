#include <numeric>

#include <lockstep/models/chain.h>
#include <lockstep/models/vm_unet.h>
#include <lockstep/ops/products.h>

namespace lockstep::models {
namespace {

constexpr int64_t kPatch = 4;

// Makes factor × factor pixels of each one, as [batch, H, W, row, column, channels].
std::shared_ptr<detail::Chain> patch_expansion(int64_t in, int64_t out, int64_t factor,
                                               decltype(&detail::into_stream) norm_of) {
  auto chain = std::make_shared<detail::Chain>();
  chain->add("expand", detail::linear(in, factor * factor * out, false));
  chain->add([=](const at::Tensor& x) { return x.unflatten(3, {factor, factor, out}); });
  chain->add_norm("norm", out, norm_of);
  return chain;
}

// Drop path for each block, from 0 up to the given rate.
std::vector<double> rising_rates(const std::vector<int64_t>& depths, double last) {
  std::vector<double> rates(std::reduce(depths.begin(), depths.end()));
  for (size_t index = 1; index < rates.size(); ++index)
    rates[index] = last * static_cast<double>(index) / static_cast<double>(rates.size() - 1);
  return rates;
}

void check_options(const VmUnetOptions& o) {
  if (o.depths.empty() || o.depths.size() != o.decoder_depths.size() ||
      std::min(std::ranges::min(o.depths), std::ranges::min(o.decoder_depths)) < 1) {
    throw std::invalid_argument("VM-UNet needs as many decoder_depths as depths, all positive.");
  }
  if (o.width < kPatch || o.width % kPatch != 0 || o.num_classes < 1 || o.in_channels < 1) {
    throw std::invalid_argument(
        "VM-UNet needs a width that is a multiple of 4, and positive num_classes and in_channels.");
  }
}

}  // namespace

VmUnetImpl::VmUnetImpl(const VmUnetOptions& options) {
  check_options(options);
  const size_t stages = options.depths.size();
  std::vector<double> rates;
  const auto add_blocks = [&](torch::nn::Module& layer, Stage& stage, int64_t channels,
                              int64_t depth) {
    const auto list = detail::folder(layer, "blocks");
    const SS2DOptions ss2d{channels, options.d_state, 2, VMambaFamily::vanilla};
    for (int64_t index = 0; index < depth; ++index) {
      stage.blocks.emplace_back(ss2d, 0, rates.back(),
                                detail::BlockNames{"ln_1", "self_attention"});
      list->register_module(std::to_string(index), stage.blocks.back());
      rates.pop_back();
    }
  };

  // The parts are registered in the order in which they run, for full sharding to fetch ahead.
  const auto root = detail::folder(*this, "vmunet");
  stem_ = root->register_module("patch_embed", std::make_shared<detail::Chain>());
  stem_->add_conv("proj", options.in_channels, options.width, {.kernel = kPatch, .stride = kPatch});
  stem_->add_norm("norm", options.width);

  rates = rising_rates(options.depths, options.drop_path);
  std::ranges::reverse(rates);
  const auto layers = detail::folder(*root, "layers");
  for (size_t index = 0; index < stages; ++index) {
    const auto layer = detail::folder(*layers, std::to_string(index));
    Stage& stage = encoder_.emplace_back();
    add_blocks(*layer, stage, options.width << index, options.depths[index]);
    if (index + 1 == stages) break;
    stage.resample = layer->register_module("downsample", std::make_shared<detail::Chain>());
    stage.resample->add_patch_merging(options.width << index);
  }

  rates = rising_rates(options.decoder_depths, options.drop_path);
  const auto layers_up = detail::folder(*root, "layers_up");
  for (size_t index = 0; index < stages; ++index) {
    const auto layer = detail::folder(*layers_up, std::to_string(index));
    const int64_t channels = options.width << (stages - 1 - index);
    Stage& stage = decoder_.emplace_back();
    if (index > 0) {
      stage.resample = layer->register_module(
          "upsample", patch_expansion(2 * channels, channels, 2, detail::into_stream));
      stage.resample->add(
          [](const at::Tensor& x) { return x.transpose(2, 3).flatten(3, 4).flatten(1, 2); });
    }
    add_blocks(*layer, stage, channels, options.decoder_depths[index]);
  }

  const int64_t last = options.width / kPatch;
  final_up_ = root->register_module(
      "final_up", patch_expansion(options.width, last, kPatch, detail::before_product));
  final_conv_ = root->register_module(
      "final_conv", nn::Conv2d(last, options.num_classes, nn::Conv2dOptions{.kernel = 1}));
}

at::Tensor VmUnetImpl::forward(const at::Tensor& images) {
  if (images.dim() != 4)
    throw std::invalid_argument("VM-UNet needs images as [batch, channels, H, W].");
  const int64_t stride = kPatch << (encoder_.size() - 1);
  const int64_t below = -images.size(2) & (stride - 1);
  const int64_t right = -images.size(3) & (stride - 1);
  at::Tensor x = stem_->forward(detail::as_map(
      below + right == 0 ? images : at::constant_pad_nd(images, {0, right, 0, below})));

  // As published, the skips are the stages' inputs, and the first goes unused.
  std::vector<at::Tensor> skips;
  for (Stage& stage : encoder_) {
    skips.push_back(x);
    for (VSSBlock& block : stage.blocks) x = block(x);
    if (stage.resample) x = stage.resample->forward(x);
  }
  for (Stage& stage : decoder_) {
    if (stage.resample) {
      x = stage.resample->forward(x + skips.back());
      skips.pop_back();
    }
    for (VSSBlock& block : stage.blocks) x = block(x);
  }

  // The pixels move to their places last, so that only the logits are copied.
  return nn::detail::linear(final_up_->forward(x), final_conv_->weight.flatten(1),
                            final_conv_->bias)
      .permute({0, 5, 1, 3, 2, 4})
      .flatten(4, 5)
      .flatten(2, 3)
      .narrow(2, 0, images.size(2))
      .narrow(3, 0, images.size(3));
}

}  // namespace lockstep::models
