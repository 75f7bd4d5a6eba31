// The fused cells of LSTM and GRU. Each forward leaves its gates in a workspace for its backward.
#include <ATen/ATen.h>

#include <lockstep/simulator/operators/stand_ins.h>

namespace lockstep::simulator {
namespace {

using at::Tensor;

Tensor plus(const Tensor& x, const OptionalTensor& bias) { return given(bias) ? x + *bias : x; }

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& from_input, const Tensor& from_hidden,
                                        const Tensor& cell, const OptionalTensor& input_bias,
                                        const OptionalTensor& hidden_bias) {
  const auto sums = plus(plus(from_input + from_hidden, input_bias), hidden_bias).chunk(4, 1);
  const Tensor in = sums[0].sigmoid();
  const Tensor forget = sums[1].sigmoid();
  const Tensor update = sums[2].tanh();
  const Tensor out = sums[3].sigmoid();
  const Tensor next = forget * cell + in * update;
  return {out * next.tanh(), next, at::cat({in, forget, update, out}, 1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_backward(const OptionalTensor& of_hidden,
                                                 const OptionalTensor& of_cell, const Tensor& cell,
                                                 const Tensor& next, const Tensor& workspace,
                                                 bool /*has_bias*/) {
  const auto gates = workspace.chunk(4, 1);
  const auto [in, forget, update, out] = std::tie(gates[0], gates[1], gates[2], gates[3]);
  const Tensor hidden = plus(at::zeros_like(cell), of_hidden);
  const Tensor of_next = plus(at::tanh_backward(hidden * out, next.tanh()), of_cell);
  const Tensor of_sums = at::cat(
      {at::sigmoid_backward(of_next * update, in), at::sigmoid_backward(of_next * cell, forget),
       at::tanh_backward(of_next * in, update), at::sigmoid_backward(hidden * next.tanh(), out)},
      1);
  return {of_sums, of_next * forget, of_sums.sum(0)};
}

std::tuple<Tensor, Tensor> gru(const Tensor& from_input, const Tensor& from_hidden,
                               const Tensor& hidden, const OptionalTensor& input_bias,
                               const OptionalTensor& hidden_bias) {
  const auto x = plus(from_input, input_bias).chunk(3, 1);
  const auto h = plus(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (x[0] + h[0]).sigmoid();
  const Tensor keep = (x[1] + h[1]).sigmoid();
  const Tensor update = (x[2] + reset * h[2]).tanh();
  return {at::lerp(update, hidden, keep), at::cat({reset, keep, update, hidden, h[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_backward(const Tensor& of_next,
                                                                const Tensor& workspace,
                                                                bool /*has_bias*/) {
  const auto saved = workspace.chunk(5, 1);
  const auto [reset, keep, update, hidden, from_hidden] =
      std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
  const Tensor of_update = at::tanh_backward(of_next * (1 - keep), update);
  const Tensor of_reset = at::sigmoid_backward(of_update * from_hidden, reset);
  const Tensor of_keep = at::sigmoid_backward(of_next * (hidden - update), keep);
  const Tensor of_x = at::cat({of_reset, of_keep, of_update}, 1);
  const Tensor of_h = at::cat({of_reset, of_keep, of_update * reset}, 1);
  return {of_x, of_h, of_next * keep, of_x.sum(0), of_h.sum(0)};
}

}  // namespace

void add_recurrent_cells(StandIns& all) {
  all["aten::_thnn_fused_lstm_cell"] = {.compute = boxed(lstm)};
  all["aten::_thnn_fused_lstm_cell_backward_impl"] = {.compute = boxed(lstm_backward)};
  all["aten::_thnn_fused_gru_cell"] = {.compute = boxed(gru)};
  all["aten::_thnn_fused_gru_cell_backward"] = {.compute = boxed(gru_backward)};
}

}  // namespace lockstep::simulator
