#pragma once

#include <lockstep/core/checkpoint/random_state.h>
#include <lockstep/core/params/parameter_state.h>
#include <lockstep/core/transform/buffer_snapshot.h>
#include <lockstep/nn/row_seeds.h>

namespace lockstep::detail {

/// All that a forward of a module depends on, besides its inputs: the generators, the rows' seeds,
/// autocast, each module's training mode, which parameters are frozen, and the buffers.
class ForwardState {
 public:
  ForwardState(const torch::nn::Module& module, c10::Device device);

  /// Call it after each run of the forward.
  void after_forward();

  /// Runs `forward` in that state, and then goes back to the present one. Throws if a parameter has
  /// been changed in place since.
  void run(const std::function<void()>& forward);

 private:
  struct Parameter {
    std::string name;
    at::Tensor tensor;
    bool requires_grad;
    SavedVersion version;
    WriteMark mark;
  };

  void swap_flags();

  c10::Device device_;
  RandomState random_;
  nn::detail::Draws draws_ = nn::detail::current_draws();
  /// For the CPU and for the device. kFloat means that autocast is off.
  std::array<at::ScalarType, 2> precisions_;
  std::vector<std::pair<torch::nn::Module*, bool>> training_;
  std::vector<Parameter> parameters_;
  BufferSnapshot buffers_;
};

}  // namespace lockstep::detail
