#include "vmamba.h"

#include <numeric>

#include <ATen/OpMathType.h>

#include <lockstep/models/scan.h>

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
  const at::Tensor u = at::silu(convolve(conv2d_, halves[0].contiguous())).contiguous();

  // A route only reorders the pixels, so the projections of all four are one product on the map.
  const int64_t states = a_logs_.size(1);
  const auto parts = at::linear(u, x_proj_weight_.flatten(0, 1))
                         .unflatten(3, {4, x_proj_weight_.size(1)})
                         .movedim(3, 0)
                         .split_with_sizes({dt_projs_weight_.size(2), states, states}, 4);
  const at::Tensor delta = at::bmm(parts[0].flatten(1, 3), dt_projs_weight_.transpose(1, 2));
  const at::Tensor scanned =
      cross_scan({.u = u,
                  .delta = delta.unflatten(1, u.sizes().slice(0, 3)),
                  .A = -a_logs_.to(at::toOpMathType(a_logs_.scalar_type())).exp(),
                  .B = parts[1],
                  .C = parts[2],
                  .D = ds_,
                  .delta_bias = dt_projs_bias_.flatten()});

  const at::Tensor y = out_norm_(scanned).to(u.scalar_type());
  return out_proj_(gated_ ? y * at::silu(halves[1]) : y);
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

at::Tensor VSSBlockImpl::add_branch(const at::Tensor& x, const at::Tensor& branch) const {
  if (!is_training() || drop_path_ == 0) return x + branch;
  const double keep = 1 - drop_path_;
  return at::addcmul(x, branch, x.new_empty({x.size(0), 1, 1, 1}).bernoulli_(keep).div_(keep));
}

at::Tensor VSSBlockImpl::forward(const at::Tensor& x) {
  return run({x}, [this](const Tensors& in) {
    const at::Tensor mixed = add_branch(in[0], op_(norm_(in[0])));
    return fc1_ ? add_branch(mixed, fc2_(at::gelu(fc1_(norm2_(mixed))))) : mixed;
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
    stem_->add("2", nn::LayerNorm(channels / 2));
    stem_->add([](const at::Tensor& x) { return at::gelu(x); });
    stem_->add_conv("5", channels / 2, channels, halving);
    stem_->add("7", nn::LayerNorm(channels));
  } else {
    stem_->add_conv("0", options.in_channels, channels, {.kernel = 4, .stride = 4});
    stem_->add("2", nn::LayerNorm(channels));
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
      stage.downsample->add("3", nn::LayerNorm(2 * channels));
    } else {
      stage.downsample->add(merge_patches);
      stage.downsample->add("norm", nn::LayerNorm(4 * channels));
      stage.downsample->add("reduction", linear(4 * channels, 2 * channels, false));
    }
    channels *= 2;
  }

  classifier_ = register_module("classifier", std::make_shared<Chain>());
  classifier_->add("norm", nn::LayerNorm(channels));
  classifier_->add([](const at::Tensor& x) { return x.mean({1, 2}); });
  classifier_->add("head", linear(channels, options.num_classes, true));
}

std::vector<at::Tensor> VMambaImpl::features(const at::Tensor& images) {
  require(images.dim() == 4, "images as [batch, channels, H, W]");
  at::Tensor x = stem_->forward(images.permute({0, 2, 3, 1}).contiguous());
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
