#pragma once

#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/region.h>
#include <lockstep/core/model_view.h>
#include <lockstep/core/tensors/random_state.h>
#include <lockstep/core/tensors/storage.h>
#include <lockstep/nn/row_seeds.h>

namespace lockstep::detail {

/// All that a model's forward depends on, besides its inputs: the generators, the rows' seeds,
/// the region, autocast, each layer's mode, which parameters are frozen, and the buffers.
class ForwardState {
 public:
  ForwardState(const ModelView& model, c10::Device device);

  /// Call it after a forward that did not go through `run`.
  void after_forward();

  /// Runs `forward` in that state, and then goes back to the present one. So it leaves no trace,
  /// such as a second batch in BatchNorm's statistics. Throws if a parameter has changed since.
  void run(const std::function<void()>& forward);

 private:
  struct Weight {
    std::string name;
    at::Tensor tensor;
    bool requires_grad;
    SavedVersion version;
    WriteMark mark;
  };
  struct Buffer {
    std::shared_ptr<Layer> layer;
    std::string name;
    at::Tensor copy;
  };

  void swap_flags();
  Scope swap_in_buffers() const;

  c10::Device device_;
  RandomState random_;
  nn::detail::Draws draws_ = nn::detail::current_draws();
  std::shared_ptr<const Region> region_ = current_region();
  at::ScalarType dtype_on_cpu_ = autocast_dtype(at::kCPU);
  at::ScalarType dtype_on_device_ = autocast_dtype(device_.type());
  std::vector<std::pair<std::shared_ptr<Layer>, bool>> training_;
  std::vector<Weight> weights_;
  std::vector<Buffer> buffers_;
};

}  // namespace lockstep::detail
