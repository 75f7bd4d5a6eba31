#pragma once

#include <lockstep/models/language/transformer_block.h>

namespace lockstep::models::detail {

/// Copies a tensor to that device. One from the host does not make it wait for a GPU.
at::Tensor upload(const at::Tensor& tensor, c10::Device device);

/// Attention within each of several sequences, such as chats or an image's windows, whose tokens
/// lie end to end. Flash attention takes them as they are. Without it, as on the CPU and in fp32,
/// sequences of about one length are gathered into a batch.
class RaggedAttention {
 public:
  /// With `causal`, a token sees only those before it.
  RaggedAttention(const std::vector<int64_t>& lengths, bool causal, c10::Device device);

  /// Of [tokens, heads, head_dim]. With a `window`, a causal token sees only that many tokens,
  /// itself included.
  at::Tensor operator()(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                        int64_t window = 0) const;

 private:
  struct Batch {
    int64_t sequences;
    int64_t length;
  };

  at::Tensor in_batches(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                        int64_t window) const;

  bool causal_;
  /// For a GPU: where each sequence starts, and where the last one ends.
  at::Tensor starts_;
  std::vector<Batch> batches_;
  /// The token in each place of the batches, and each token's place. They are undefined if the
  /// tokens lie in that order already.
  at::Tensor tokens_;
  at::Tensor places_;
};

/// The rotated keys and the values of one layer, for rows that grow by one token at a time. The
/// rows' prompts end in the same column.
class KeyValueCache {
 public:
  /// `prompt_tokens` is [rows, columns], with the place in `k` and `v` of each prompt token.
  void start(const at::Tensor& k, const at::Tensor& v, const at::Tensor& prompt_tokens,
             int64_t new_tokens);
  /// Adds each row's next token, and attends from it. `mask` is [rows, 1, 1, columns and more],
  /// with false for padding, or is undefined.
  at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const at::Tensor& mask, int64_t window);
  void keep_rows(const at::Tensor& rows);

 private:
  /// [rows, heads, capacity, head_dim]
  at::Tensor keys_;
  at::Tensor values_;
  int64_t length_ = 0;
};

}  // namespace lockstep::models::detail
