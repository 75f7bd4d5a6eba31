#pragma once

#include <lockstep/export.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>

// Decoder-only language models of the Llama, Mistral and Qwen families, with Hugging Face's tensor
// names.
namespace lockstep::models {

namespace detail {

class Decoding;
class RmsNorm;
class TransformerBlock;
class VisionEncoder;

}  // namespace detail

/// Slows the rotations down for a longer context. The defaults leave them as they are.
struct RopeScaling {
  double factor = 1;
  /// If not 0, Llama 3's rule, which spares the fast rotations. Otherwise all are slowed alike.
  double original_positions = 0;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

/// Qwen2.5-VL's encoder of images. The defaults are those of the published models.
struct VisionOptions {
  int64_t hidden = 1280;
  int64_t intermediate = 3420;
  int64_t layers = 32;
  int64_t heads = 16;
  /// The side of a patch in pixels, the side of a token's cell in patches, and a patch's frames.
  int64_t patch = 14;
  int64_t merge = 2;
  int64_t frames = 2;
  /// The side of an attention window in pixels, and the layers that see the whole image.
  int64_t window = 112;
  std::vector<int64_t> full_attention = {7, 15, 23, 31};
  /// The token that stands for a cell of an image.
  int64_t image_token = 151655;
  /// How many of the decoder's rotary pairs follow time, rows and columns.
  std::array<int64_t, 3> rope_sections = {16, 24, 24};
  /// An image is scaled to an area between these.
  int64_t min_pixels = 3136;
  int64_t max_pixels = 12845056;
  std::array<double, 3> mean = {0.48145466, 0.4578275, 0.40821073};
  std::array<double, 3> std = {0.26862954, 0.26130258, 0.27577711};
};

/// The rows and columns of tokens that an image of that size becomes.
LOCKSTEP_API std::pair<int64_t, int64_t> image_cells(int64_t height, int64_t width,
                                                     const VisionOptions& options);
/// Scales [3, height, width], as bytes or from 0 to 1, to those cells. It returns bytes on the CPU.
LOCKSTEP_API at::Tensor resize_image(const at::Tensor& image, const VisionOptions& options);

struct CausalLmOptions {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  /// 0 for `heads`, and for hidden / heads.
  int64_t key_value_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 2048;
  double norm_eps = 1e-6;
  double rope_theta = 10000;
  RopeScaling rope_scaling = {};
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied_embeddings = false;
  /// A token whose embedding gets no gradient from being looked up, or -1.
  int64_t padding_token = -1;
  /// Qwen3's RMSNorm on each head's queries and keys.
  bool qk_norm = false;
  /// For each layer, how many tokens one sees, or 0 for all before it. It may be empty.
  std::vector<int64_t> sliding_windows = {};
  std::optional<VisionOptions> vision = {};
};

/// Reads the config.json of transformers 4 or 5. Refuses, by name, a feature that this lacks and a
/// key that it does not know. The model has no dropout, whatever `attention_dropout` says. As in
/// transformers, the embeddings are not tied if the folder's weights have a head that differs.
LOCKSTEP_API CausalLmOptions read_causal_lm_config(const std::filesystem::path& folder);

/// Takes the pixel limits, mean and std from the folder's image processor, if it has one.
/// `read_causal_lm_config` does so for the model's folder, and an adapter's may have another.
LOCKSTEP_API void read_image_processor(const std::filesystem::path& folder, VisionOptions& options);

/// The folder's model.safetensors, or the shards that its index names, as one file. Qwen2.5-VL's
/// tensors get their published names. If they had others, the metadata has "renamed".
LOCKSTEP_API io::TensorFile open_causal_lm_weights(const std::filesystem::path& folder);

/// Rows of tokens that lie end to end, without padding. None sees another.
struct Sequences {
  /// As int64 on the CPU. An image has `image_token` once for each of its cells.
  at::Tensor tokens;
  std::vector<int64_t> lengths;
  /// From `resize_image`, in the order of their tokens.
  std::vector<at::Tensor> images = {};
  /// Under full sharding all ranks enter the same blocks, so set this if any rank has an image.
  bool runs_encoder = false;
};

struct GenerationOptions {
  int64_t max_new_tokens = 256;
  /// No end token is drawn before so many.
  int64_t min_new_tokens = 0;
  /// Each of these ends a completion, and is its last token.
  std::vector<int64_t> end_tokens = {};
  /// 0 takes the likeliest token. This and the next four are transformers'.
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  /// On several ranks, `ProcessGroup::any`. A rank that is done then keeps in step with the others.
  std::function<bool(bool)> on_any_rank = {};
};

/// One completion to make.
struct Draw {
  /// Its row among the prompts. Several draws may share one, which is then computed once.
  int64_t prompt = 0;
  /// Its random numbers follow from this alone.
  uint64_t seed = 0;
};

class LOCKSTEP_API CausalLmImpl : public nn::Module {
 public:
  static constexpr int64_t kIgnored = -100;

  explicit CausalLmImpl(CausalLmOptions options);

  /// Tokens [batch, T] to logits [batch, T, vocabulary]. Rows may be padded on the right with any
  /// token, since no position sees a later one.
  at::Tensor forward(const at::Tensor& tokens);

  /// The log-probability of each label given the tokens before it, as [batch, T] in fp32. Labels
  /// are unshifted, and the result is 0 at the first position and where a label is kIgnored. The
  /// logits exist only a chunk at a time. Labels that lie on the CPU spare the host a wait for the
  /// GPU.
  at::Tensor log_probs(const at::Tensor& tokens, const at::Tensor& labels);
  /// The same with one label and one result for each token of the sequences.
  at::Tensor log_probs(const Sequences& sequences, const at::Tensor& labels,
                       double temperature = 1);

  /// The new tokens of each draw, with a key-value cache and without a graph.
  std::vector<std::vector<int64_t>> generate(const Sequences& prompts,
                                             const std::vector<Draw>& draws,
                                             const GenerationOptions& options);

  const CausalLmOptions& options() const { return options_; }

 private:
  friend class detail::Decoding;
  class LOCKSTEP_HIDDEN Table;
  /// An `Attend` for the layer of that number.
  using Attention = std::function<at::Tensor(size_t layer, const at::Tensor& q, const at::Tensor& k,
                                             const at::Tensor& v)>;

  at::Tensor embed(const at::Tensor& tokens);
  /// Their embeddings with the images', and on the host their positions [tokens, 3]. The
  /// tokens' `seeds` are for dropout in the vision encoder.
  std::pair<at::Tensor, at::Tensor> embed(const Sequences& sequences, const at::Tensor& seeds = {});
  Attention causal_attention(const std::vector<int64_t>& lengths) const;
  at::Tensor decode(at::Tensor x, const at::Tensor& positions, const Attention& attention);
  at::Tensor hidden_states(const at::Tensor& tokens);
  at::Tensor logits(const at::Tensor& hidden);
  at::Tensor label_log_probs(const at::Tensor& hidden, const at::Tensor& labels,
                             const std::vector<int64_t>& lengths);
  c10::Device device() const;

  CausalLmOptions options_;
  std::shared_ptr<detail::VisionEncoder> visual_;
  std::shared_ptr<Table> embedding_;
  std::vector<std::shared_ptr<detail::TransformerBlock>> layers_;
  std::shared_ptr<detail::RmsNorm> norm_;
  std::shared_ptr<Table> head_;
};
TORCH_MODULE(CausalLm);

}  // namespace lockstep::models
