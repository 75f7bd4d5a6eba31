// Elementwise operators whose CPU kernels take other arguments than their CUDA ones need.
#include <ATen/ATen.h>

#include <lockstep/simulator/operators/stand_ins.h>

namespace lockstep::simulator {
namespace {

using at::Tensor;

// The CPU kernel takes no generator.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> training) {
  if (training == false) return {input, at::ones_like(input, at::kBool)};
  const Tensor kept =
      at::empty(input.sizes(), at::kBool).bernoulli_(1 - p, philox_state().cpu_generator());
  return {input * kept * (p < 1 ? 1 / (1 - p) : 0), kept};
}

// The CPU kernel reads a buffer that CUDA's forward leaves empty.
Tensor log_sigmoid_backward(const Tensor& of_output, const Tensor& input,
                            const Tensor& /*buffer*/) {
  return of_output * at::sigmoid(-input);
}

}  // namespace

void add_elementwise(StandIns& all) {
  all["aten::native_dropout"] = {.compute = boxed(dropout)};
  all["aten::log_sigmoid_backward"] = {.compute = boxed(log_sigmoid_backward)};
}

}  // namespace lockstep::simulator
