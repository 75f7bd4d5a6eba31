#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>

namespace lockstep::models {

struct MlpOptions {
  int64_t inputs = 784;
  std::vector<int64_t> hidden = {256, 256};
  int64_t outputs = 10;
  double dropout = 0;
};

/// Flattens each sample, then applies the linear layers `layers.0`, `layers.1` … with GELU and
/// dropout between them.
class LOCKSTEP_API MlpImpl : public torch::nn::Module {
 public:
  explicit MlpImpl(const MlpOptions& options);
  at::Tensor forward(const at::Tensor& input);

 private:
  class LOCKSTEP_HIDDEN Layer;

  std::vector<std::shared_ptr<Layer>> layers_;
};
TORCH_MODULE(Mlp);

}  // namespace lockstep::models
