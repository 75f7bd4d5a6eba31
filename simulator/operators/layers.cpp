// Layers whose CPU kernels take, or leave for backward, other things than their CUDA kernels do.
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

// The CPU kernel may leave out each index's bag and each bag's size, which CUDA always gives.
std::tuple<Tensor, Tensor, Tensor, Tensor> embedding_bag(const Tensor& table, const Tensor& indices,
                                                         const Tensor& offsets, bool by_frequency,
                                                         int64_t mode, bool sparse,
                                                         const OptionalTensor& weights,
                                                         bool ends_with_offset, int64_t padding) {
  const auto [output, no_bags, no_sizes, largest] = at::_embedding_bag(
      table, indices, offsets, by_frequency, mode, sparse, weights, ends_with_offset, padding);
  const Tensor bags = at::bucketize(at::arange(indices.numel()), offsets, false, true) - 1;
  const Tensor sizes =
      at::zeros(offsets.sizes(), at::kLong).index_add_(0, bags, (indices != padding).to(at::kLong));
  return {output, bags, sizes, largest};
}

// Only CUDA multiplies 16 bits into 32.
Tensor& product_in_fp32(const Tensor& a, const Tensor& b, at::ScalarType /*dtype*/, Tensor& out) {
  return at::matmul_out(out, a, b);
}

}  // namespace

void add_layers(StandIns& all) {
  all["aten::mm.dtype_out"] = all["aten::bmm.dtype_out"] = {.compute = boxed(product_in_fp32)};
  all["aten::_embedding_bag"] =
      all["aten::_embedding_bag_forward_only"] = {.compute = boxed(embedding_bag)};
  all["aten::native_dropout"] = {.compute = boxed(dropout)};
  all["aten::log_sigmoid_backward"] = {.compute = boxed(log_sigmoid_backward)};
}

}  // namespace lockstep::simulator
