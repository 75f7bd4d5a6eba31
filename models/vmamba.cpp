#include "vmamba.h"

#include <numeric>

#include <ATen/autocast_mode.h>

#include <lockstep/models/fused.h>

namespace lockstep::models {
namespace {

// The published cut is at ±2, which is a hundred deviations out.
nn::Linear linear(int64_t in, int64_t out, bool bias) {
  return nn::Linear(in, out, nn::LinearOptions{.bias = bias, .init = nn::normal(0.02)});
}

// Permuting gives LibTorch a channels-last tensor, so nothing is copied either way.
at::Tensor convolve(nn::Conv2d& conv, const at::Tensor& map) {
  return conv(map.permute({0, 3, 1, 2})).permute({0, 2, 3, 1});
}

// The norm's result goes straight into a product, so it is written in that product's dtype.
detail::Norm before_product(const nn::LayerNorm& layer, const at::Tensor& x) {
  return {layer->weight, layer->bias, detail::product_dtype(x)};
}

// The same for the residual stream. As with LibTorch's layer_norm, autocast keeps that in fp32 on a
// GPU.
detail::Norm into_stream(const nn::LayerNorm& layer, const at::Tensor& x) {
  const bool widens =
      x.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA) && x.scalar_type() != at::kDouble;
  return {layer->weight, layer->bias, widens ? at::kFloat : x.scalar_type()};
}

at::Tensor merge_patches(const at::Tensor& map) {
  const at::Tensor even = at::constant_pad_nd(map, {0, 0, 0, map.size(2) % 2, 0, map.size(1) % 2});
  return even.unflatten(2, {even.size(2) / 2, 2})
      .unflatten(1, {even.size(1) / 2, 2})
      .permute({0, 1, 3, 4, 2, 5})
      .flatten(3);
}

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

VSSBlockImpl::VSSBlockImpl(const SS2DOptions& options, double mlp_ratio, double drop_path)
    : drop_path_(drop_path),
      norm_(register_module("norm", nn::LayerNorm(options.channels))),
      op_(register_module("op", SS2D(options))) {
  require(drop_path >= 0 && drop_path < 1, "a drop_path from 0 to below 1");
  const auto hidden = static_cast<int64_t>(mlp_ratio * static_cast<double>(options.channels));
  if (hidden <= 0) return;
  norm2_ = register_module("norm2", nn::LayerNorm(options.channels));
  const auto mlp = register_module("mlp", std::make_shared<torch::nn::Module>());
  fc1_ = mlp->register_module("fc1", linear(options.channels, hidden, true));
  fc2_ = mlp->register_module("fc2", linear(hidden, options.channels, true));
}

at::Tensor VSSBlockImpl::forward(const at::Tensor& x) {
  return run({x}, [this](const Tensors& in) {
    const double kept = is_training() ? 1 - drop_path_ : 1;
    const int64_t branches = fc1_ ? 2 : 1;
    const Tensors keep =
        kept < 1 ? in[0].new_empty({branches, in[0].size(0)}, at::kFloat).bernoulli_(kept).unbind()
                 : Tensors(branches);
    const auto [input, normed] = detail::add_norm(in[0], {}, before_product(norm_, in[0]));
    const auto [mixed, for_mlp] =
        detail::add_norm(input, {op_(normed), keep[0], 1 / kept},
                         fc1_ ? before_product(norm2_, input) : detail::Norm());
    if (!fc1_) return mixed;
    return detail::add_norm(mixed, {fc2_(at::gelu(fc1_(for_mlp))), keep[1], 1 / kept}, {}).sum;
  });
}

// A block of steps that run one after another.
class VMambaImpl::Chain : public nn::Module, public nn::Block {
 public:
  void add(std::function<at::Tensor(const at::Tensor&)> step) { steps_.push_back(std::move(step)); }

  template <class Layer>
  void add(const std::string& name, Layer layer) {
    register_module(name, layer);
    add([layer](const at::Tensor& x) mutable { return layer(x); });
  }

  void add_norm(const std::string& name, int64_t channels,
                decltype(&into_stream) norm_of = into_stream) {
    const nn::LayerNorm layer = register_module(name, nn::LayerNorm(channels));
    add([layer, norm_of](const at::Tensor& x) {
      return detail::add_norm(x, {}, norm_of(layer, x)).normed;
    });
  }

  void add_conv(const std::string& name, int64_t in, int64_t out, nn::Conv2dOptions options) {
    options.layout = at::MemoryFormat::ChannelsLast;
    nn::Conv2d conv = register_module(name, nn::Conv2d(in, out, options));
    add([conv](const at::Tensor& x) mutable { return convolve(conv, x); });
  }

  at::Tensor forward(const at::Tensor& input) {
    return run({input}, [this](const Tensors& in) {
      at::Tensor x = in[0];
      for (const auto& step : steps_) x = step(x);
      return x;
    });
  }

 private:
  std::vector<std::function<at::Tensor(const at::Tensor&)>> steps_;
};

VMambaImpl::VMambaImpl(const VMambaOptions& options) {
  require(options.width >= 2 && options.num_classes > 0 && options.in_channels > 0,
          "a width of at least 2, and positive num_classes and in_channels");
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

  const auto folder = [](torch::nn::Module& parent, const std::string& name) {
    return parent.register_module(name, std::make_shared<torch::nn::Module>());
  };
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
      stage.downsample->add(merge_patches);
      stage.downsample->add_norm("norm", 4 * channels, before_product);
      stage.downsample->add("reduction", linear(4 * channels, 2 * channels, false));
    }
    channels *= 2;
  }

  classifier_ = register_module("classifier", std::make_shared<Chain>());
  classifier_->add_norm("norm", channels);
  classifier_->add([](const at::Tensor& x) { return x.mean({1, 2}); });
  classifier_->add("head", linear(channels, options.num_classes, true));
}

std::vector<at::Tensor> VMambaImpl::features(const at::Tensor& images) {
  require(images.dim() == 4, "images as [batch, channels, H, W]");
  at::Tensor x = stem_->forward(
      images.permute({0, 2, 3, 1})
          .to(detail::product_dtype(images), false, false, at::MemoryFormat::Contiguous)
          .contiguous());
  std::vector<at::Tensor> maps;
  for (Stage& stage : stages_) {
    for (VSSBlock& block : stage.blocks) x = block(x);
    maps.push_back(x.permute({0, 3, 1, 2}));
    if (stage.downsample) x = stage.downsample->forward(x);
  }
  return maps;
}

at::Tensor VMambaImpl::forward(const at::Tensor& images) {
  return classifier_->forward(features(images).back().permute({0, 2, 3, 1}));
}

}  // namespace lockstep::models
