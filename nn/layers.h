#pragma once

#include <torch/nn/pimpl.h>

#include <lockstep/export.h>
#include <lockstep/nn/module.h>

// Layers with the tensor names of PyTorch's, which can be built without storage and filled
// later. They mix freely with LibTorch's own.
namespace lockstep::nn {

struct LinearOptions {
  bool bias = true;
  /// Empty for PyTorch's uniform(1 / sqrt(in)). With one of its own, the bias starts at zero.
  Init init = {};
};

class LOCKSTEP_API LinearImpl : public Module {
 public:
  LinearImpl(int64_t in, int64_t out, const LinearOptions& options = {});
  at::Tensor forward(const at::Tensor& x);

  at::Tensor weight;
  at::Tensor bias;
  /// If set, it stands in for `at::linear`. Set by lockstep.
  at::Tensor (*product)(const at::Tensor& x, const at::Tensor& weight,
                        const at::Tensor& bias) = nullptr;
  /// If set, its result for the same input is added to the layer's, unless it is undefined.
  std::function<at::Tensor(const at::Tensor&)> adapter;
};
TORCH_MODULE(Linear);

namespace detail {
/// With an undefined bias, it leaves the layer's own to a fused operator that follows.
LOCKSTEP_API at::Tensor forward_with_bias(const LinearImpl& layer, const at::Tensor& x,
                                          const at::Tensor& bias);
}  // namespace detail

/// Normalises the last dimension.
class LOCKSTEP_API LayerNormImpl : public Module {
 public:
  explicit LayerNormImpl(int64_t features, double eps = 1e-5);
  at::Tensor forward(const at::Tensor& x);

  at::Tensor weight;
  at::Tensor bias;

 private:
  double eps_;
};
TORCH_MODULE(LayerNorm);

struct Conv2dOptions {
  int64_t kernel = 3;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t groups = 1;
  bool bias = true;
  /// That of the weight. Unless it is the input's, every forward and backward copies the weight.
  at::MemoryFormat layout = at::MemoryFormat::Contiguous;
  /// Empty for PyTorch's uniform(1 / sqrt(fan_in)).
  Init init = {};
};

class LOCKSTEP_API Conv2dImpl : public Module {
 public:
  Conv2dImpl(int64_t in, int64_t out, Conv2dOptions options);
  at::Tensor forward(const at::Tensor& x);

  at::Tensor weight;
  at::Tensor bias;

 private:
  Conv2dOptions options_;
};
TORCH_MODULE(Conv2d);

/// BatchNorm1d, 2d and 3d in one.
class LOCKSTEP_API BatchNormImpl : public Module {
 public:
  explicit BatchNormImpl(int64_t features, double eps = 1e-5, double momentum = 0.1);
  at::Tensor forward(const at::Tensor& x);

  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;
  double eps;
  double momentum;
  /// For lockstep's own use. `synchronize_batch_norm` sets it.
  bool synchronized = false;
};
TORCH_MODULE(BatchNorm);

}  // namespace lockstep::nn
