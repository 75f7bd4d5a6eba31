#pragma once

#include <lockstep/io/tensor_file.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>

// Decoder-only language models of the Llama and Qwen2 families, with Hugging Face's tensor names.
namespace lockstep::models {

/// Slows the rotations down for a longer context. The defaults leave them as they are.
struct RopeScaling {
  double factor = 1;
  /// If not 0, Llama 3's rule, which spares the fast rotations. Otherwise all are slowed alike.
  double original_positions = 0;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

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
};

/// Reads the config.json of transformers 4 or 5. Refuses, by name, a feature that this lacks.
CausalLmOptions read_causal_lm_config(const std::filesystem::path& folder);

/// The folder's model.safetensors, or the shards that its index names, as one file.
io::TensorFile open_causal_lm_weights(const std::filesystem::path& folder);

/// Rows may be padded on the right with any token, since no position sees a later one.
class CausalLmImpl : public nn::Module {
 public:
  static constexpr int64_t kIgnored = -100;

  explicit CausalLmImpl(CausalLmOptions options);

  /// Tokens [batch, T] to logits [batch, T, vocabulary].
  at::Tensor forward(const at::Tensor& tokens);

  /// The log-probability of each label given the tokens before it, as [batch, T] in fp32. Labels
  /// are unshifted, and the result is 0 at the first position and where a label is kIgnored. The
  /// logits exist only a chunk at a time. Labels that lie on the CPU spare the host a wait for the
  /// GPU.
  at::Tensor log_probs(const at::Tensor& tokens, const at::Tensor& labels);

  const CausalLmOptions& options() const { return options_; }

 private:
  class Table;
  class Norm;
  class Layer;

  at::Tensor hidden_states(const at::Tensor& tokens);

  CausalLmOptions options_;
  std::shared_ptr<Table> embedding_;
  std::vector<std::shared_ptr<Layer>> layers_;
  std::shared_ptr<Norm> norm_;
  std::shared_ptr<Table> head_;
};
TORCH_MODULE(CausalLm);

}  // namespace lockstep::models
