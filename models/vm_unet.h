#pragma once

#include <lockstep/export.h>
#include <lockstep/models/vmamba.h>

namespace lockstep::models {

/// The defaults are those of the published model for ISIC.
struct VmUnetOptions {
  /// The channels of the first stage, a multiple of 4. Each stage doubles them.
  int64_t width = 96;
  std::vector<int64_t> depths = {2, 2, 2, 2};
  /// From the smallest map up.
  std::vector<int64_t> decoder_depths = {2, 2, 2, 1};
  int64_t d_state = 16;
  /// The rate of the deepest blocks. It falls in a line to 0 at both ends.
  double drop_path = 0.2;
  int64_t num_classes = 1;
  int64_t in_channels = 3;
};

/// VM-UNet (Ruan and Xiang, arXiv 2402.02491), with the tensor names of the published models.
class LOCKSTEP_API VmUnetImpl : public nn::Module {
 public:
  explicit VmUnetImpl(const VmUnetOptions& options);

  /// Images [batch, channels, H, W] to logits [batch, classes, H, W]. Sides that the smallest map
  /// does not divide are padded with zeros on the way.
  at::Tensor forward(const at::Tensor& images);

 private:
  struct Stage {
    std::vector<VSSBlock> blocks;
    /// It follows the blocks in the encoder, and precedes them in the decoder.
    std::shared_ptr<detail::Chain> resample;
  };

  std::shared_ptr<detail::Chain> stem_;
  std::vector<Stage> encoder_;
  std::vector<Stage> decoder_;
  std::shared_ptr<detail::Chain> final_up_;
  nn::Conv2d final_conv_ = nullptr;
};
TORCH_MODULE(VmUnet);

}  // namespace lockstep::models
