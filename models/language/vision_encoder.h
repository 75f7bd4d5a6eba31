#pragma once

#include <lockstep/models/causal_lm.h>
#include <lockstep/models/language/transformer_block.h>

namespace lockstep::models::detail {

/// Qwen2.5-VL's encoder, for still images. A cell is a square of patches, and becomes one token.
class VisionEncoder : public nn::Module {
 public:
  VisionEncoder(VisionOptions options, int64_t output);

  /// Images as `resize_image` gives them, to [cells, output], image by image and row by row.
  /// Without any it still runs every block.
  at::Tensor forward(const std::vector<at::Tensor>& images, c10::Device device);

 private:
  class PatchEmbedding;

  at::Tensor patches_of(const std::vector<at::Tensor>& images, c10::Device device) const;

  VisionOptions options_;
  std::shared_ptr<PatchEmbedding> embedding_;
  std::vector<std::shared_ptr<TransformerBlock>> blocks_;
  std::shared_ptr<Chain> merger_;
};

}  // namespace lockstep::models::detail
