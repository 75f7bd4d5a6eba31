#include <numbers>

#include <lockstep/models/chain.h>
#include <lockstep/models/dropout.h>
#include <lockstep/models/upernet.h>

// The head's maps are [batch, channels, H, W], and lie channels-last.
namespace lockstep::models {
namespace {

constexpr std::array<int64_t, 4> kPoolSizes{1, 2, 3, 6};

at::Tensor resized_like(const at::Tensor& map, const at::Tensor& other) {
  return at::upsample_bilinear2d(map, other.sizes().slice(2), /*align_corners=*/false);
}

// A map of one pixel has no layout of its own, and at::cat would then fall back to channels-first.
at::Tensor join_channels(std::vector<at::Tensor> maps) {
  for (at::Tensor& map : maps) map = map.permute({0, 2, 3, 1});
  return at::cat(maps, 3).permute({0, 3, 1, 2});
}

}  // namespace

// mmcv's ConvModule: a convolution, BatchNorm and ReLU.
class UperNetImpl::Unit : public nn::Module, public nn::Block {
 public:
  Unit(int64_t in, int64_t out, int64_t kernel)
      : conv_(in, out,
              nn::Conv2dOptions{
                  .kernel = kernel,
                  .padding = kernel / 2,
                  .bias = false,
                  .layout = at::MemoryFormat::ChannelsLast,
                  .init = nn::normal(std::numbers::sqrt2 / std::sqrt(out * kernel * kernel))}),
        norm_(out) {
    register_module("conv", conv_);
    register_module("bn", norm_);
  }

  at::Tensor forward(const at::Tensor& x) {
    return run({x}, [this](const Tensors& in) { return norm_(conv_(in[0])).relu_(); });
  }

 private:
  nn::Conv2d conv_;
  nn::BatchNorm norm_;
};

UperNetImpl::UperNetImpl(const UperNetOptions& options) : dropout_(options.dropout) {
  const int64_t stages = std::ssize(options.backbone.depths);
  const int64_t channels = options.channels;
  if (stages < 2 || channels < 2 || options.num_classes < 1 || !(dropout_ >= 0 && dropout_ < 1)) {
    throw std::invalid_argument(
        "UPerNet needs two stages or more, at least 2 channels, positive num_classes, and a "
        "dropout from 0 to below 1.");
  }
  const auto width_of = [&](int64_t stage) { return options.backbone.width << stage; };
  const auto unit = [](torch::nn::Module& parent, const std::string& name, int64_t in, int64_t out,
                       int64_t kernel) {
    return parent.register_module(name, std::make_shared<Unit>(in, out, kernel));
  };
  const auto conv_seg = [&](torch::nn::Module& head, int64_t in) {
    const nn::Conv2dOptions pointwise{.kernel = 1, .init = nn::normal(0.01)};
    return head.register_module("conv_seg", nn::Conv2d(in, options.num_classes, pointwise));
  };

  VMambaOptions headless = options.backbone;
  headless.num_classes = 0;
  backbone_ = register_module("backbone", VMamba(headless));
  for (int64_t stage = 0; stage < stages; ++stage) {
    out_norms_.push_back(backbone_->register_module("outnorm" + std::to_string(stage),
                                                    nn::LayerNorm(width_of(stage))));
  }

  const auto head = detail::folder(*this, "decode_head");
  const auto pools = detail::folder(*head, "psp_modules");
  for (size_t index = 0; index < kPoolSizes.size(); ++index) {
    pooled_.push_back(unit(*detail::folder(*pools, std::to_string(index)), "1",
                           width_of(stages - 1), channels, 1));
  }
  bottleneck_ = unit(*head, "bottleneck",
                     width_of(stages - 1) + (std::ssize(kPoolSizes) * channels), channels, 3);
  const auto laterals = detail::folder(*head, "lateral_convs");
  const auto pyramid = detail::folder(*head, "fpn_convs");
  for (int64_t stage = 0; stage + 1 < stages; ++stage) {
    laterals_.push_back(unit(*laterals, std::to_string(stage), width_of(stage), channels, 1));
    pyramid_.push_back(unit(*pyramid, std::to_string(stage), channels, channels, 3));
  }
  pyramid_bottleneck_ = unit(*head, "fpn_bottleneck", stages * channels, channels, 3);
  conv_seg_ = conv_seg(*head, channels);

  const auto auxiliary = detail::folder(*this, "auxiliary_head");
  auxiliary_ =
      unit(*detail::folder(*auxiliary, "convs"), "0", width_of(stages - 2), channels / 2, 3);
  auxiliary_conv_seg_ = conv_seg(*auxiliary, channels / 2);
}

std::vector<at::Tensor> UperNetImpl::features(const at::Tensor& images) {
  std::vector<at::Tensor> maps = backbone_->features(images);
  for (size_t stage = 0; stage < maps.size(); ++stage) {
    const at::Tensor x = maps[stage].permute({0, 2, 3, 1});
    maps[stage] = detail::add_norm(x, {}, detail::before_product(out_norms_[stage], x))
                      .normed.permute({0, 3, 1, 2});
  }
  return maps;
}

at::Tensor UperNetImpl::decode(const std::vector<at::Tensor>& maps) {
  std::vector<at::Tensor> scales{maps.back()};
  for (size_t index = 0; index < kPoolSizes.size(); ++index) {
    const int64_t size = kPoolSizes[index];
    const at::Tensor pooled = at::adaptive_avg_pool2d(maps.back(), {size, size});
    scales.push_back(resized_like(pooled_[index]->forward(pooled), maps.back()));
  }
  const at::Tensor coarsest = bottleneck_->forward(join_channels(scales));

  std::vector<at::Tensor> levels;
  for (size_t stage = 0; stage < laterals_.size(); ++stage)
    levels.push_back(laterals_[stage]->forward(maps[stage]));
  levels.push_back(coarsest);
  for (size_t stage = laterals_.size(); stage-- > 0;)
    levels[stage] = levels[stage] + resized_like(levels[stage + 1], levels[stage]);
  for (size_t stage = 0; stage < levels.size(); ++stage) {
    if (stage < pyramid_.size()) levels[stage] = pyramid_[stage]->forward(levels[stage]);
    if (stage > 0) levels[stage] = resized_like(levels[stage], levels[0]);
  }
  return pyramid_bottleneck_->forward(join_channels(levels));
}

at::Tensor UperNetImpl::classify(nn::Conv2d& conv_seg, const at::Tensor& map,
                                 const at::Tensor& images) {
  // A loss wants its logits channels-first, and that copy is cheap while they are small.
  return resized_like(conv_seg(models::feature_dropout(map, dropout_, is_training())).contiguous(),
                      images);
}

at::Tensor UperNetImpl::forward(const at::Tensor& images) {
  return classify(conv_seg_, decode(features(images)), images);
}

std::vector<at::Tensor> UperNetImpl::forward_with_auxiliary(const at::Tensor& images) {
  const std::vector<at::Tensor> maps = features(images);
  return {classify(conv_seg_, decode(maps), images),
          classify(auxiliary_conv_seg_, auxiliary_->forward(maps[maps.size() - 2]), images)};
}

}  // namespace lockstep::models
