#include <numeric>

#include <lockstep/models/chain.h>
#include <lockstep/models/dropout.h>
#include <lockstep/models/vmamba.h>

namespace lockstep::models {
namespace {

using detail::before_product;
using detail::Chain;
using detail::folder;
using detail::linear;

// The inverse softplus of a step that is log-uniform on [0.001, 0.1].
void init_time_step(at::Tensor& bias, const at::Generator& generator) {
  bias.uniform_(std::log(0.001), std::log(0.1), generator).exp_().expm1_().log_();
}

void init_decay(at::Tensor& logs, const at::Generator& /*generator*/) {
  logs.copy_(at::arange(1, logs.size(1) + 1, at::kFloat).log());
}

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("VMamba needs ") + what + ".");
}

}  // namespace

SS2DImpl::SS2DImpl(const SS2DOptions& options) : gated_(options.family == VMambaFamily::vanilla) {
  const auto inner =
      static_cast<int64_t>(options.ssm_ratio * static_cast<double>(options.channels));
  const int64_t rank = (options.channels + 15) / 16;
  const int64_t states = options.d_state;
  require(inner > 0 && rank > 0 && states > 0, "positive channels, ssm_ratio and d_state");
  x_proj_weight_ =
      declare("x_proj_weight", {4, rank + (2 * states), inner}, nn::uniform(1 / std::sqrt(inner)));
  dt_projs_weight_ = declare("dt_projs_weight", {4, inner, rank}, nn::uniform(1 / std::sqrt(rank)));
  dt_projs_bias_ = declare("dt_projs_bias", {4, inner}, init_time_step);
  a_logs_ = declare("A_logs", {4 * inner, states}, init_decay);
  ds_ = declare("Ds", {4 * inner}, nn::constant(1));
  in_proj_ =
      register_module("in_proj", linear(options.channels, gated_ ? 2 * inner : inner, false));
  conv2d_ = register_module(
      "conv2d",
      nn::Conv2d(inner, inner, nn::Conv2dOptions{.padding = 1, .groups = inner, .bias = gated_}));
  out_norm_ = register_module("out_norm", nn::LayerNorm(inner));
  out_proj_ = register_module("out_proj", linear(inner, options.channels, false));
}

at::Tensor SS2DImpl::forward(const at::Tensor& x) {
  const at::Tensor projected = in_proj_(x);
  const auto halves = gated_ ? projected.chunk(2, 3) : std::vector{projected};
  const at::Tensor u = detail::conv_silu(halves[0], conv2d_->weight, conv2d_->bias);
  const at::Tensor scanned =
      detail::projected_scan(u, {x_proj_weight_, dt_projs_weight_, dt_projs_bias_, a_logs_, ds_});
  const detail::Norm norm{out_norm_->weight, out_norm_->bias, u.scalar_type(),
                          gated_ ? halves[1] : at::Tensor()};
  return out_proj_(detail::add_norm(scanned, {}, norm).normed);
}

VSSBlockImpl::VSSBlockImpl(const SS2DOptions& options, double mlp_ratio, double drop_path,
                           const detail::BlockNames& names)
    : drop_path_(drop_path),
      norm_(register_module(names.norm, nn::LayerNorm(options.channels))),
      op_(register_module(names.op, SS2D(options))) {
  require(drop_path >= 0 && drop_path < 1, "a drop_path from 0 to below 1");
  const auto hidden = static_cast<int64_t>(mlp_ratio * static_cast<double>(options.channels));
  if (hidden <= 0) return;
  norm2_ = register_module("norm2", nn::LayerNorm(options.channels));
  const auto mlp = folder(*this, "mlp");
  fc1_ = mlp->register_module("fc1", linear(options.channels, hidden, true));
  fc2_ = mlp->register_module("fc2", linear(hidden, options.channels, true));
}

at::Tensor VSSBlockImpl::forward(const at::Tensor& x) {
  return run({x}, [this](const Tensors& in) {
    const double kept = is_training() ? 1 - drop_path_ : 1;
    const auto branch = [&](const at::Tensor& values) -> detail::Branch {
      if (kept == 1) return {values};
      return {values, keep_mask({values.size(0)}, drop_path_, values.device()), 1 / kept};
    };
    const auto [input, normed] = detail::add_norm(in[0], {}, before_product(norm_, in[0]));
    const auto [mixed, for_mlp] = detail::add_norm(
        input, branch(op_(normed)), fc1_ ? before_product(norm2_, input) : detail::Norm());
    if (!fc1_) return mixed;
    const at::Tensor hidden =
        detail::bias_gelu(nn::detail::forward_with_bias(*fc1_, for_mlp, {}), fc1_->bias);
    return detail::add_norm(mixed, branch(fc2_(hidden)), {}).sum;
  });
}

VMambaImpl::VMambaImpl(const VMambaOptions& options) {
  require(options.width >= 2 && options.num_classes >= 0 && options.in_channels > 0,
          "a width of at least 2, positive in_channels, and no negative num_classes");
  require(!options.depths.empty() && std::ranges::min(options.depths) > 0, "positive depths");
  const bool v2 = options.family == VMambaFamily::v2;
  const nn::Conv2dOptions halving{.kernel = 3, .stride = 2, .padding = 1};
  int64_t channels = options.width;

  stem_ = register_module("patch_embed", std::make_shared<Chain>());
  if (v2) {
    stem_->add_conv("0", options.in_channels, channels / 2, halving);
    stem_->add_norm("2", channels / 2, before_product);
    stem_->add([](const at::Tensor& x) { return at::gelu(x); });
    stem_->add_conv("5", channels / 2, channels, halving);
    stem_->add_norm("7", channels);
  } else {
    stem_->add_conv("0", options.in_channels, channels, {.kernel = 4, .stride = 4});
    stem_->add_norm("2", channels);
  }

  const auto layers = folder(*this, "layers");
  const int64_t blocks = std::reduce(options.depths.begin(), options.depths.end());
  const double drop_step =
      options.drop_path / static_cast<double>(std::max<int64_t>(blocks - 1, 1));
  int blocks_before = 0;
  for (const int64_t depth : options.depths) {
    const auto layer = folder(*layers, std::to_string(stages_.size()));
    const auto list = folder(*layer, "blocks");
    Stage& stage = stages_.emplace_back();
    for (int64_t index = 0; index < depth; ++index) {
      const SS2DOptions ss2d{channels, options.d_state, options.ssm_ratio, options.family};
      stage.blocks.emplace_back(ss2d, options.mlp_ratio, drop_step * blocks_before++);
      list->register_module(std::to_string(index), stage.blocks.back());
    }
    if (stages_.size() == options.depths.size()) break;
    stage.downsample = layer->register_module("downsample", std::make_shared<Chain>());
    if (v2) {
      stage.downsample->add_conv("1", channels, 2 * channels, halving);
      stage.downsample->add_norm("3", 2 * channels);
    } else {
      stage.downsample->add_patch_merging(channels);
    }
    channels *= 2;
  }

  if (options.num_classes == 0) return;
  classifier_ = register_module("classifier", std::make_shared<Chain>());
  classifier_->add_norm("norm", channels);
  classifier_->add([](const at::Tensor& x) { return x.mean({1, 2}); });
  classifier_->add("head", linear(channels, options.num_classes, true));
}

std::vector<at::Tensor> VMambaImpl::features(const at::Tensor& images) {
  require(images.dim() == 4, "images as [batch, channels, H, W]");
  at::Tensor x = stem_->forward(detail::as_map(images));
  std::vector<at::Tensor> maps;
  for (Stage& stage : stages_) {
    for (VSSBlock& block : stage.blocks) x = block(x);
    maps.push_back(x.permute({0, 3, 1, 2}));
    if (stage.downsample) x = stage.downsample->forward(x);
  }
  return maps;
}

at::Tensor VMambaImpl::forward(const at::Tensor& images) {
  require(classifier_ != nullptr, "classes for `forward`. Call `features`, or set num_classes");
  return classifier_->forward(features(images).back().permute({0, 2, 3, 1}));
}

}  // namespace lockstep::models
