#pragma once

#include <lockstep/export.h>
#include <lockstep/models/vmamba.h>

namespace lockstep::models {

/// The defaults of the head are those of the published models for ADE20K.
struct UperNetOptions {
  /// It needs two stages or more. Its `num_classes` is not used.
  VMambaOptions backbone = {};
  /// Those of the head. The auxiliary head has half as many.
  int64_t channels = 512;
  double dropout = 0.1;
  int64_t num_classes = 150;
};

/// UPerNet (Xiao et al., arXiv 1807.10221) over VMamba, with mmsegmentation's tensor names. On
/// several ranks it wants its BatchNorm synchronised.
class LOCKSTEP_API UperNetImpl : public nn::Module {
 public:
  explicit UperNetImpl(const UperNetOptions& options);

  /// Images [batch, channels, H, W] to logits [batch, classes, H, W].
  at::Tensor forward(const at::Tensor& images);
  /// Those logits, and the auxiliary head's.
  std::vector<at::Tensor> forward_with_auxiliary(const at::Tensor& images);

 private:
  class LOCKSTEP_HIDDEN Unit;
  using Units = std::vector<std::shared_ptr<Unit>>;

  std::vector<at::Tensor> features(const at::Tensor& images);
  at::Tensor decode(const std::vector<at::Tensor>& maps);
  at::Tensor classify(nn::Conv2d& conv_seg, const at::Tensor& map, const at::Tensor& images);

  double dropout_;
  VMamba backbone_ = nullptr;
  std::vector<nn::LayerNorm> out_norms_;
  Units pooled_;
  std::shared_ptr<Unit> bottleneck_;
  Units laterals_;
  Units pyramid_;
  std::shared_ptr<Unit> pyramid_bottleneck_;
  nn::Conv2d conv_seg_ = nullptr;
  std::shared_ptr<Unit> auxiliary_;
  nn::Conv2d auxiliary_conv_seg_ = nullptr;
};
TORCH_MODULE(UperNet);

}  // namespace lockstep::models
