#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>

namespace lockstep::models {

struct ResNetOptions {
  /// 18 or 50.
  int depth = 18;
  int64_t num_classes = 1000;
  int64_t in_channels = 3;
};

/// ResNet (He et al., arXiv 1512.03385), with torchvision's tensor names and initialisation.
class LOCKSTEP_API ResNetImpl : public nn::Module {
 public:
  explicit ResNetImpl(const ResNetOptions& options);

  /// Images [batch, channels, H, W] to logits.
  at::Tensor forward(const at::Tensor& images);

 private:
  class LOCKSTEP_HIDDEN Residual;

  nn::Conv2d conv1_;
  nn::BatchNorm bn1_;
  std::vector<std::shared_ptr<Residual>> blocks_;
  nn::Linear fc_ = nullptr;
};
TORCH_MODULE(ResNet);

}  // namespace lockstep::models
