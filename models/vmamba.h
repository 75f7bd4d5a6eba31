#pragma once

#include <lockstep/export.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>

// VMamba (Liu et al., arXiv 2401.10166), with the tensor names and the initialisation of the
// published models. Inside, feature maps are [batch, H, W, channels].
namespace lockstep::models {

namespace detail {

class Chain;

struct BlockNames {
  const char* norm = "norm";
  const char* op = "op";
};

}  // namespace detail

enum class VMambaFamily {
  v2,       ///< An MLP in each block, and convolutions between the stages.
  vanilla,  ///< A gate instead of the MLP, and merged patches between the stages.
};

struct SS2DOptions {
  int64_t channels = 96;
  int64_t d_state = 1;
  double ssm_ratio = 1;
  VMambaFamily family = VMambaFamily::v2;
};

/// The 2D selective scan with its projections: [batch, H, W, channels] to the same.
class LOCKSTEP_API SS2DImpl : public nn::Module {
 public:
  explicit SS2DImpl(const SS2DOptions& options);
  at::Tensor forward(const at::Tensor& x);

 private:
  bool gated_;
  at::Tensor x_proj_weight_;
  at::Tensor dt_projs_weight_;
  at::Tensor dt_projs_bias_;
  at::Tensor a_logs_;
  at::Tensor ds_;
  nn::Linear in_proj_ = nullptr;
  nn::Conv2d conv2d_ = nullptr;
  nn::LayerNorm out_norm_ = nullptr;
  nn::Linear out_proj_ = nullptr;
};
TORCH_MODULE(SS2D);

/// The residual block: SS2D and, unless `mlp_ratio` is 0, an MLP.
class LOCKSTEP_API VSSBlockImpl : public nn::Module, public nn::Block {
 public:
  explicit VSSBlockImpl(const SS2DOptions& options, double mlp_ratio = 4, double drop_path = 0,
                        const detail::BlockNames& names = {});
  at::Tensor forward(const at::Tensor& x);

 private:
  double drop_path_;
  nn::LayerNorm norm_;
  SS2D op_;
  nn::LayerNorm norm2_ = nullptr;
  nn::Linear fc1_ = nullptr;
  nn::Linear fc2_ = nullptr;
};
TORCH_MODULE(VSSBlock);

/// The defaults are those of vmamba_tiny_s1l8, without its drop path.
struct VMambaOptions {
  VMambaFamily family = VMambaFamily::v2;
  /// The channels of the first stage. Each stage doubles them.
  int64_t width = 96;
  std::vector<int64_t> depths = {2, 2, 8, 2};
  int64_t d_state = 1;
  double ssm_ratio = 1;
  double mlp_ratio = 4;
  /// The rate of the last block. It rises in a line from 0 at the first.
  double drop_path = 0;
  /// 0 leaves the classifier out, for a backbone.
  int64_t num_classes = 1000;
  int64_t in_channels = 3;
};

/// The nine published models, by name.
LOCKSTEP_API const std::map<std::string, VMambaOptions>& vmamba_presets();

class LOCKSTEP_API VMambaImpl : public nn::Module {
 public:
  explicit VMambaImpl(const VMambaOptions& options);

  /// Images [batch, channels, H, W] to logits.
  at::Tensor forward(const at::Tensor& images);

  /// The output of each stage's blocks as [batch, channels, H, W], at strides 4, 8, 16 and 32.
  std::vector<at::Tensor> features(const at::Tensor& images);

 private:
  struct Stage {
    std::vector<VSSBlock> blocks;
    std::shared_ptr<detail::Chain> downsample;
  };

  std::shared_ptr<detail::Chain> stem_;
  std::vector<Stage> stages_;
  std::shared_ptr<detail::Chain> classifier_;
};
TORCH_MODULE(VMamba);

/// Renames the tensors that older or single-file VMamba code spells differently.
LOCKSTEP_API io::TensorFile with_vmamba_names(io::TensorFile file);

}  // namespace lockstep::models
