#include "causal_lm.h"

#include <numbers>

#include <lockstep/models/chain.h>
#include <lockstep/models/log_probs.h>

namespace lockstep::models {
namespace {

// Logits at a time: enough to keep a GPU busy, and few enough for a CPU's cache.
constexpr int64_t kGpuChunk = int64_t{1} << 26;
constexpr int64_t kCpuChunk = int64_t{1} << 20;

using detail::folder;

// The angle of each position, for each pair of a head's channels: [T, head_dim / 2], in fp32.
at::Tensor rope_angles(const CausalLmOptions& options, int64_t positions, c10::Device device) {
  const auto floats = at::dtype(at::kFloat).device(device);
  at::Tensor speeds = 1 / at::pow(options.rope_theta,
                                  at::arange(0, options.head_dim, 2, floats) / options.head_dim);
  const RopeScaling& scaling = options.rope_scaling;
  at::Tensor spared = at::zeros_like(speeds);
  if (scaling.original_positions > 0) {
    const at::Tensor turns = speeds * (scaling.original_positions / (2 * std::numbers::pi));
    spared =
        ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor))
            .clamp(0, 1);
  }
  speeds = at::lerp(speeds / scaling.factor, speeds, spared);
  return at::arange(positions, floats).unsqueeze(1) * speeds;
}

// On an H100 LibTorch prefers cuDNN's attention, which builds a plan for each new length. That can
// take a second, and nearly every batch has a new length. Flash attention needs none.
at::Tensor causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  at::Context& context = at::globalContext();
  std::shared_ptr<void> restore;
  if (q.is_cuda() && context.userEnabledCuDNNSDP() && context.userEnabledFlashSDP()) {
    context.setSDPUseCuDNN(false);
    restore = {nullptr, [&](void*) { context.setSDPUseCuDNN(true); }};
  }
  return at::scaled_dot_product_attention(q, k, v, {}, 0, /*is_causal=*/true);
}

}  // namespace

// The embedding, or the head. They are blocks, because they are often the largest tensors.
class CausalLmImpl::Table : public nn::Module, public nn::Block {
 public:
  Table(int64_t vocabulary, int64_t hidden)
      : weight(declare("weight", {vocabulary, hidden}, nn::normal(0.02))) {}
  explicit Table(const at::Tensor& tied) : weight(register_parameter("weight", tied)) {}

  using Block::run;

  at::Tensor weight;
};

class CausalLmImpl::Norm : public nn::Module {
 public:
  explicit Norm(const CausalLmOptions& options)
      : weight_(declare("weight", {options.hidden}, nn::constant(1))), eps_(options.norm_eps) {}

  /// Adds the branch, if there is one, and normalises the sum for the next product.
  detail::Normed add_norm(const at::Tensor& x, const at::Tensor& branch = {}) const {
    return detail::add_norm(
        x, {branch},
        {.weight = weight_, .dtype = detail::product_dtype(x), .eps = eps_, .centres = false});
  }

  at::Tensor forward(const at::Tensor& x) const {
    return detail::add_norm(
               x, {}, {.weight = weight_, .dtype = x.scalar_type(), .eps = eps_, .centres = false})
        .normed;
  }

 private:
  at::Tensor weight_;
  double eps_;
};

class CausalLmImpl::Layer : public nn::Module, public nn::Block {
 public:
  explicit Layer(const CausalLmOptions& o) : head_dim_(o.head_dim) {
    const auto add = [](torch::nn::Module& parent, const char* name, int64_t in, int64_t out,
                        bool bias) {
      return parent.register_module(name,
                                    nn::Linear(in, out, nn::LinearOptions{bias, nn::normal(0.02)}));
    };
    const auto attention = folder(*this, "self_attn");
    q_ = add(*attention, "q_proj", o.hidden, o.heads * o.head_dim, o.qkv_bias);
    k_ = add(*attention, "k_proj", o.hidden, o.key_value_heads * o.head_dim, o.qkv_bias);
    v_ = add(*attention, "v_proj", o.hidden, o.key_value_heads * o.head_dim, o.qkv_bias);
    o_ = add(*attention, "o_proj", o.heads * o.head_dim, o.hidden, o.output_bias);
    const auto mlp = folder(*this, "mlp");
    gate_ = add(*mlp, "gate_proj", o.hidden, o.intermediate, o.mlp_bias);
    up_ = add(*mlp, "up_proj", o.hidden, o.intermediate, o.mlp_bias);
    down_ = add(*mlp, "down_proj", o.intermediate, o.hidden, o.mlp_bias);
    before_attention_ = register_module("input_layernorm", std::make_shared<Norm>(o));
    before_mlp_ = register_module("post_attention_layernorm", std::make_shared<Norm>(o));
  }

  at::Tensor forward(const at::Tensor& stream, const at::Tensor& cos, const at::Tensor& sin) {
    return run({stream, cos, sin}, [this](const Tensors& in) {
      const auto [input, normed] = before_attention_->add_norm(in[0]);
      const auto [x, for_mlp] = before_mlp_->add_norm(input, attend(normed, in[1], in[2]));
      return x + down_(detail::swiglu(gate_(for_mlp), up_(for_mlp)));
    });
  }

 private:
  at::Tensor attend(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
    const auto heads = [&](const at::Tensor& y) {
      return y.unflatten(2, {y.size(2) / head_dim_, head_dim_});
    };
    const at::Tensor q = detail::rope(heads(q_(x)), cos, sin).transpose(1, 2);
    at::Tensor k = detail::rope(heads(k_(x)), cos, sin).transpose(1, 2);
    at::Tensor v = heads(v_(x)).transpose(1, 2);
    // Not every fused kernel takes grouped heads, and the fallback would hold all T × T scores.
    if (const int64_t group = q.size(1) / k.size(1); group > 1) {
      const auto repeat = [&](const at::Tensor& y) {
        return y.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
      };
      k = repeat(k);
      v = repeat(v);
    }
    // A rank without rows has to reach the same parameters, and the fused kernels refuse it.
    const at::Tensor mixed = x.size(0) == 0 ? q + k + v : causal_attention(q, k, v);
    return o_(mixed.transpose(1, 2).flatten(2));
  }

  int64_t head_dim_;
  nn::Linear q_ = nullptr, k_ = nullptr, v_ = nullptr, o_ = nullptr;
  nn::Linear gate_ = nullptr, up_ = nullptr, down_ = nullptr;
  std::shared_ptr<Norm> before_attention_;
  std::shared_ptr<Norm> before_mlp_;
};

CausalLmImpl::CausalLmImpl(CausalLmOptions options) : options_(options) {
  auto& o = options_;
  if (o.key_value_heads == 0) o.key_value_heads = o.heads;
  if (o.head_dim == 0 && o.heads > 0) o.head_dim = o.hidden / o.heads;
  if (std::min({o.vocabulary, o.hidden, o.intermediate, o.layers, o.heads, o.key_value_heads,
                o.head_dim}) < 1 ||
      o.heads % o.key_value_heads != 0 || o.head_dim % 2 != 0) {
    throw std::invalid_argument(
        "a language model needs positive sizes, an even head_dim, and a "
        "number of key-value heads that divides the number of heads.");
  }
  const auto model = folder(*this, "model");
  embedding_ =
      model->register_module("embed_tokens", std::make_shared<Table>(o.vocabulary, o.hidden));
  const auto layers = folder(*model, "layers");
  for (int64_t index = 0; index < o.layers; ++index) {
    layers_.push_back(layers->register_module(std::to_string(index), std::make_shared<Layer>(o)));
  }
  norm_ = model->register_module("norm", std::make_shared<Norm>(o));
  head_ = register_module("lm_head", o.tied_embeddings
                                         ? std::make_shared<Table>(embedding_->weight)
                                         : std::make_shared<Table>(o.vocabulary, o.hidden));
}

at::Tensor CausalLmImpl::hidden_states(const at::Tensor& tokens) {
  if (tokens.dim() != 2)
    throw std::invalid_argument("a language model takes tokens as [batch, T].");
  at::Tensor x = embedding_->run({tokens}, [this](const nn::Block::Tensors& in) {
    return at::embedding(embedding_->weight, in[0], options_.padding_token);
  });
  const at::Tensor angles = rope_angles(options_, tokens.size(1), x.device()).unsqueeze(1);
  const at::Tensor cos = angles.cos().to(x.scalar_type());
  const at::Tensor sin = angles.sin().to(x.scalar_type());
  for (const auto& layer : layers_) x = layer->forward(x, cos, sin);
  return norm_->forward(x);
}

at::Tensor CausalLmImpl::forward(const at::Tensor& tokens) {
  return head_->run({hidden_states(tokens)}, [this](const nn::Block::Tensors& in) {
    return at::linear(in[0], head_->weight);
  });
}

at::Tensor CausalLmImpl::log_probs(const at::Tensor& tokens, const at::Tensor& labels) {
  if (labels.sizes() != tokens.sizes()) {
    throw std::invalid_argument("log_probs takes one label for each token, unshifted.");
  }
  const at::Tensor hidden = hidden_states(tokens).flatten(0, 1);
  const at::Tensor wanted = labels != kIgnored;
  wanted.select(1, 0).fill_(false);
  const at::Tensor found = wanted.flatten().nonzero().squeeze(1);
  const auto here = [&](const at::Tensor& x) {
    if (!x.is_cpu() || !hidden.is_cuda()) return x.to(hidden.device());
    return x.pin_memory().to(hidden.device(), /*non_blocking=*/true);
  };
  const at::Tensor targets = here(labels.flatten().index_select(0, found));
  const at::Tensor positions = here(found);

  const at::Tensor values = head_->run(
      {hidden.index_select(0, positions - 1), targets}, [this](const nn::Block::Tensors& in) {
        return label_log_probs(in[0], head_->weight, in[1], in[0].is_cpu() ? kCpuChunk : kGpuChunk);
      });
  return values.new_zeros({labels.numel()}).index_copy(0, positions, values).view(labels.sizes());
}

}  // namespace lockstep::models
