#include <numbers>
#include <numeric>
#include <span>

#include <lockstep/models/causal_lm.h>
#include <lockstep/models/language/attention.h>
#include <lockstep/models/language/log_probs.h>
#include <lockstep/models/language/vision_encoder.h>
#include <lockstep/nn/row_seeds.h>
#include <lockstep/ops/products.h>

namespace lockstep::models {
namespace {

using detail::folder;
using detail::RmsNorm;
using detail::upload;

// Logits at a time: enough to keep a GPU busy, and few enough for a CPU's cache.
constexpr int64_t kGpuChunk = int64_t{1} << 26;
constexpr int64_t kCpuChunk = int64_t{1} << 20;

// cuBLAS takes a quarter of a millisecond to choose a kernel for a shape that it has not met, and
// each number of tokens gives a step new shapes. So on a GPU, so many rows round that number up.
int64_t filler_for(int64_t tokens, c10::Device device) {
  constexpr int64_t kMultiple = 64;
  return device.is_cuda() ? (kMultiple - (tokens % kMultiple)) % kMultiple : 0;
}

at::Tensor with_filler(const at::Tensor& rows, int64_t filler) {
  if (filler == 0 || !rows.defined()) return rows;
  std::vector<int64_t> padding(2 * rows.dim());
  padding.back() = filler;
  return at::constant_pad_nd(rows, padding);
}

// The model's rows are tokens, so each gets a seed from its sample's. There may be several
// sequences for each sample, as in a pair: first one of each sample, and then the next of each.
// The result is undefined if the caller has set no seeds for such samples.
at::Tensor seeds_of_tokens(const std::vector<int64_t>& lengths) {
  nn::detail::Draws& draws = nn::detail::current_draws();
  const auto call = static_cast<uint64_t>(draws.count++);
  const size_t samples = draws.seeds.defined() ? draws.seeds.numel() : 0;
  if (samples == 0 || lengths.size() % samples != 0) return {};
  const at::Tensor of_samples = draws.seeds.cpu();
  std::vector<int64_t> seeds;
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const auto seed = static_cast<uint64_t>(of_samples.accessor<int64_t, 1>()[sequence % samples]);
    const uint64_t first = (call << 48) + (sequence / samples << 32);
    for (uint64_t place = first; place < first + std::max<int64_t>(lengths[sequence], 0); ++place)
      seeds.push_back(static_cast<int64_t>(seed + (place * 0xd1342543de82ef95U)));
  }
  return at::tensor(seeds, at::kLong);
}

class DecoderLayer final : public detail::TransformerBlock {
 public:
  explicit DecoderLayer(const CausalLmOptions& o) : head_dim_(o.head_dim) {
    const auto attention = folder(*this, "self_attn");
    const auto add = [&](const char* name, int64_t heads) {
      return attention->register_module(name,
                                        detail::linear(o.hidden, heads * o.head_dim, o.qkv_bias));
    };
    const auto norm = [&](int64_t features) {
      return std::make_shared<RmsNorm>(features, o.norm_eps);
    };
    q_ = add("q_proj", o.heads);
    k_ = add("k_proj", o.key_value_heads);
    v_ = add("v_proj", o.key_value_heads);
    output_ = attention->register_module(
        "o_proj", detail::linear(o.heads * o.head_dim, o.hidden, o.output_bias));
    if (o.qk_norm) {
      q_norm_ = attention->register_module("q_norm", norm(o.head_dim));
      k_norm_ = attention->register_module("k_norm", norm(o.head_dim));
    }
    add_mlp(o.hidden, o.intermediate, o.mlp_bias);
    before_attention_ = register_module("input_layernorm", norm(o.hidden));
    before_mlp_ = register_module("post_attention_layernorm", norm(o.hidden));
  }

 private:
  std::array<at::Tensor, 3> project(const at::Tensor& x) override {
    const auto heads = [&](nn::Linear& layer, const RmsNorm* norm) {
      const at::Tensor y = layer(x);
      const at::Tensor split = y.unflatten(1, {y.size(1) / head_dim_, head_dim_});
      return norm != nullptr ? norm->forward(split) : split;
    };
    return {heads(q_, q_norm_.get()), heads(k_, k_norm_.get()), heads(v_, nullptr)};
  }

  int64_t head_dim_;
  nn::Linear q_ = nullptr, k_ = nullptr, v_ = nullptr;
  std::shared_ptr<RmsNorm> q_norm_;
  std::shared_ptr<RmsNorm> k_norm_;
};

// The angle of each token, for each pair of a head's channels: [tokens, head_dim / 2], in fp32.
// `positions` has one column, or one for each of time, row and column.
at::Tensor rope_angles(const CausalLmOptions& options, const at::Tensor& positions) {
  at::Tensor speeds =
      detail::rotary_speeds(options.rope_theta, options.head_dim, positions.device());
  const RopeScaling& scaling = options.rope_scaling;
  if (scaling.original_positions > 0) {
    const at::Tensor turns = speeds * (scaling.original_positions / (2 * std::numbers::pi));
    const at::Tensor spared =
        (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
    speeds = at::lerp(speeds / scaling.factor, speeds, spared.clamp(0, 1));
  } else if (scaling.factor != 1) {
    speeds = speeds / scaling.factor;
  }
  if (!options.vision || positions.size(1) == 1) return positions.narrow(1, 0, 1) * speeds;
  std::vector<at::Tensor> sections = speeds.split_with_sizes(options.vision->rope_sections);
  for (int axis = 0; axis < 3; ++axis)
    sections[axis] = positions.narrow(1, axis, 1) * sections[axis];
  return at::cat(sections, 1);
}

// Text has one position on all three axes. An image that starts at p has (p, p + row, p + column),
// and the text goes on from the next number.
struct Positions {
  Positions(const Sequences& sequences, const std::optional<VisionOptions>& vision) {
    const at::Tensor ids = sequences.tokens.contiguous();
    const std::span tokens(ids.data_ptr<int64_t>(), ids.numel());
    auto image = sequences.images.begin();
    for (const int64_t length : sequences.lengths) {
      const int64_t end = size() + length;
      for (int64_t next = 0; size() < end;) {
        if (!vision || tokens[size()] != vision->image_token) {
          axes.insert(axes.end(), 3, next++);
          continue;
        }
        require(image != sequences.images.end() && image->dim() == 3);
        const int64_t cell = vision->patch * vision->merge;
        const int64_t rows = image->size(1) / cell;
        const int64_t columns = image++->size(2) / cell;
        require(rows * columns > 0);
        for (int64_t place = 0; place < rows * columns; ++place) {
          require(size() < end && tokens[size()] == vision->image_token);
          of_images.push_back(size());
          axes.insert(axes.end(), {next, next + (place / columns), next + (place % columns)});
        }
        next += std::max(rows, columns);
      }
    }
    require(image == sequences.images.end());
  }

  int64_t size() const { return std::ssize(axes) / 3; }

  static void require(bool condition) {
    if (condition) return;
    throw std::invalid_argument(
        "the images do not fit the tokens. Pass each through resize_image, and give it one image "
        "token for each of its image_cells.");
  }

  std::vector<int64_t> axes;
  std::vector<int64_t> of_images;
};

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

CausalLmImpl::CausalLmImpl(CausalLmOptions options) : options_(std::move(options)) {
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
  o.sliding_windows.resize(o.layers);
  if (o.vision) {
    const auto& sections = o.vision->rope_sections;
    if (std::ranges::min(sections) < 0 ||
        2 * std::reduce(sections.begin(), sections.end()) != o.head_dim)
      throw std::invalid_argument("the three rotary sections have to add up to half of head_dim.");
    visual_ =
        register_module("visual", std::make_shared<detail::VisionEncoder>(*o.vision, o.hidden));
  }
  const auto model = folder(*this, "model");
  embedding_ =
      model->register_module("embed_tokens", std::make_shared<Table>(o.vocabulary, o.hidden));
  const auto layers = folder(*model, "layers");
  for (int64_t index = 0; index < o.layers; ++index)
    layers_.push_back(
        layers->register_module(std::to_string(index), std::make_shared<DecoderLayer>(o)));
  norm_ = model->register_module("norm", std::make_shared<RmsNorm>(o.hidden, o.norm_eps));
  head_ = register_module("lm_head", o.tied_embeddings
                                         ? std::make_shared<Table>(embedding_->weight)
                                         : std::make_shared<Table>(o.vocabulary, o.hidden));
}

c10::Device CausalLmImpl::device() const { return embedding_->weight.device(); }

at::Tensor CausalLmImpl::embed(const at::Tensor& tokens) {
  return embedding_->run({tokens}, [this](const nn::Block::Tensors& in) {
    return at::embedding(embedding_->weight, in[0], options_.padding_token);
  });
}

std::pair<at::Tensor, at::Tensor> CausalLmImpl::embed(const Sequences& sequences,
                                                      const at::Tensor& seeds) {
  const auto& [tokens, lengths, images, runs_encoder] = sequences;
  if (!tokens.defined() || !tokens.is_cpu() || tokens.scalar_type() != at::kLong ||
      tokens.dim() != 1 ||
      std::ranges::any_of(lengths, [](int64_t length) { return length < 1; }) ||
      std::reduce(lengths.begin(), lengths.end()) != tokens.numel()) {
    throw std::invalid_argument(
        "sequences need their tokens as flat int64 on the CPU, and positive lengths that add up to "
        "those.");
  }
  const Positions positions(sequences, options_.vision);
  at::Tensor cells;
  const at::Tensor of_images = at::tensor(positions.of_images, at::kLong);
  if (visual_ && (runs_encoder || !images.empty())) {
    const nn::RowSeeds of_cells(seeds.defined() ? ~seeds.index_select(0, of_images) : seeds);
    cells = visual_->forward(images, device());
  }
  at::Tensor x = embed(upload(tokens, device()));
  if (cells.defined()) x = x.index_copy(0, upload(of_images, device()), cells.to(x.scalar_type()));
  return {x, at::tensor(positions.axes, at::kLong).view({tokens.numel(), 3})};
}

CausalLmImpl::Attention CausalLmImpl::causal_attention(const std::vector<int64_t>& lengths) const {
  return [this, attention = detail::RaggedAttention(lengths, /*causal=*/true, device())](
             size_t layer, const auto& q, const auto& k, const auto& v) {
    return attention(q, k, v, options_.sliding_windows[layer]);
  };
}

at::Tensor CausalLmImpl::decode(at::Tensor x, const at::Tensor& positions,
                                const Attention& attention) {
  const detail::Rotation rotate(rope_angles(options_, upload(positions, x.device())),
                                x.scalar_type());
  for (size_t layer = 0; layer < layers_.size(); ++layer)
    x = layers_[layer]->forward(x, rotate, std::bind_front(attention, layer));
  return norm_->forward(x);
}

at::Tensor CausalLmImpl::hidden_states(const at::Tensor& tokens) {
  if (tokens.dim() != 2)
    throw std::invalid_argument("a language model takes tokens as [batch, T].");
  const at::Tensor positions = at::arange(tokens.size(1), tokens.options()).repeat(tokens.size(0));
  return decode(embed(tokens.flatten()), positions.unsqueeze(1),
                causal_attention(std::vector(tokens.size(0), tokens.size(1))));
}

at::Tensor CausalLmImpl::logits(const at::Tensor& hidden) {
  return head_->run({hidden}, [this](const nn::Block::Tensors& in) {
    return nn::detail::linear(in[0], head_->weight, {});
  });
}

at::Tensor CausalLmImpl::forward(const at::Tensor& tokens) {
  return logits(hidden_states(tokens)).unflatten(0, tokens.sizes());
}

at::Tensor CausalLmImpl::label_log_probs(const at::Tensor& hidden, const at::Tensor& labels,
                                         const std::vector<int64_t>& lengths) {
  // Nothing predicts a sequence's first token.
  std::vector<int64_t> starts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});
  const at::Tensor wanted =
      (labels != kIgnored)
          .index_fill_(0, upload(at::tensor(starts, at::kLong), labels.device()), false);
  const at::Tensor found = wanted.nonzero().squeeze(1);
  const at::Tensor targets = upload(labels.index_select(0, found), hidden.device());
  const at::Tensor positions = upload(found, hidden.device());

  const int64_t filler = filler_for(found.numel(), hidden.device());
  const at::Tensor values = head_->run(
      {with_filler(hidden.index_select(0, positions - 1), filler), with_filler(targets, filler)},
      [this](const nn::Block::Tensors& in) {
        return models::label_log_probs(in[0], head_->weight, in[1],
                                       in[0].is_cpu() ? kCpuChunk : kGpuChunk);
      });
  return values.new_zeros({labels.numel()})
      .index_copy(0, positions, values.narrow(0, 0, found.numel()));
}

at::Tensor CausalLmImpl::log_probs(const at::Tensor& tokens, const at::Tensor& labels) {
  if (labels.sizes() != tokens.sizes())
    throw std::invalid_argument("log_probs takes one label for each token, unshifted.");
  const at::Tensor hidden = hidden_states(tokens);
  return label_log_probs(hidden, labels.flatten(), std::vector(tokens.size(0), tokens.size(1)))
      .view(labels.sizes());
}

at::Tensor CausalLmImpl::log_probs(const Sequences& sequences, const at::Tensor& labels,
                                   double temperature) {
  if (labels.sizes() != sequences.tokens.sizes() || !(temperature > 0))
    throw std::invalid_argument(
        "log_probs takes one label for each token, unshifted, and a temperature above 0.");
  const at::Tensor seeds = seeds_of_tokens(sequences.lengths);
  const auto [x, positions] = embed(sequences, seeds);
  // The filler is one more sequence, which has no labels.
  const int64_t filler = filler_for(x.size(0), x.device());
  std::vector<int64_t> lengths = sequences.lengths;
  lengths.push_back(filler);
  const nn::RowSeeds of_tokens(with_filler(seeds, filler));
  const at::Tensor hidden =
      decode(with_filler(x, filler), with_filler(positions, filler), causal_attention(lengths));
  return label_log_probs(temperature == 1 ? hidden : hidden / temperature, labels,
                         sequences.lengths);
}

}  // namespace lockstep::models
