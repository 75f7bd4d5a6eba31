#pragma once

#include <torch/optim/optimizer.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/export.h>

namespace lockstep {
namespace detail {
class BackwardCoordinator;
}

/// While it lives, this thread's operators on that kind of device run in mixed precision, as under
/// Python's torch.autocast. Put it around forward and the loss.
///
/// It casts a weight anew for each use. PyTorch keeps the casts, which goes wrong if the scope also
/// holds an optimizer step, or a forward without gradients.
class LOCKSTEP_API Autocast {
 public:
  /// kBFloat16 or kHalf; kFloat turns autocast off.
  Autocast(c10::Device device, at::ScalarType dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  Scope restore_;
};

struct LossScalerOptions {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
};

/// Keeps fp16 gradients in range, like Python's GradScaler. All ranks skip the same steps and hold
/// the same scale.
///
///     ddp.backward(scaler.scale(loss_sum), count);
///     scaler.step(optimizer);
///     scaler.update();
class LOCKSTEP_API LossScaler {
 public:
  explicit LossScaler(ProcessGroup group, LossScalerOptions options = {});

  /// An undefined loss stays undefined.
  at::Tensor scale(const at::Tensor& loss) const;

  /// Collective. Divides the gradients by the scale, if that has not been done since `update`.
  /// Call it yourself only to look at the gradients, or to clip them, before `step`.
  void unscale(torch::optim::Optimizer& optimizer, Site = Site::current());

  /// Collective. Steps unless a gradient overflowed. With one of LibTorch's optimizers the host has
  /// to wait for the device to know that, and with lockstep's it does not.
  void step(torch::optim::Optimizer& optimizer, Site = Site::current());

  /// Once an iteration, after the last `step`.
  void update();

  /// A float on the device.
  const at::Tensor& current_scale() const { return scale_; }

  void checkpoint(Archive& archive);

 private:
  ProcessGroup group_;
  LossScalerOptions options_;
  std::shared_ptr<detail::BackwardCoordinator> coordinator_;
  at::Tensor scale_;
  at::Tensor good_steps_;
  std::map<const void*, at::Tensor> found_inf_;
};

}  // namespace lockstep
