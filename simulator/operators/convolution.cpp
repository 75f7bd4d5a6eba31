// Convolutions. LibTorch's own code still checks the shapes and chooses the memory format.
#include <ATen/ATen.h>
#include <ATen/native/ConvUtils.h>

#include <lockstep/simulator/operators/stand_ins.h>

namespace lockstep::simulator {
namespace {

using at::IntArrayRef;
using at::Tensor;

struct Geometry {
  IntArrayRef stride;
  IntArrayRef padding;
  IntArrayRef dilation;
  bool transposed;
  IntArrayRef output_padding;
  int64_t groups;
};

at::MemoryFormat check_and_choose_format(const Tensor& input, const Tensor& weight,
                                         const OptionalTensor& bias, const Geometry& g) {
  for (const Tensor& other : {weight, given(bias) ? *bias : weight}) {
    TORCH_CHECK(other.scalar_type() == input.scalar_type(), "Input type (", input.toString(),
                ") and weight type (", other.toString(), ") should be the same");
  }
  const auto symbolic = c10::fromIntArrayRefSlow;
  const auto backend = at::native::select_conv_backend(
      input, weight, bias, symbolic(g.stride), symbolic(g.padding), symbolic(g.dilation),
      g.transposed, symbolic(g.output_padding), g.groups, std::nullopt);
  return input.dim() == 3 ? at::MemoryFormat::Contiguous
                          : at::native::_determine_backend_memory_format(input, weight, backend);
}

Tensor allocate_forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                        bool transposed, IntArrayRef output_padding, int64_t groups) {
  const auto format = check_and_choose_format(
      input, weight, bias, {stride, padding, dilation, transposed, output_padding, groups});
  const auto each = [&](IntArrayRef values) {
    return values.size() == 1 ? std::vector(input.dim() - 2, values[0]) : values.vec();
  };
  const std::vector<int64_t> sizes =
      transposed
          ? at::native::conv_input_size(input.sizes(), weight.sizes(), each(padding),
                                        each(output_padding), each(stride), each(dilation), groups)
          : at::native::conv_output_size(input.sizes(), weight.sizes(), each(padding), each(stride),
                                         each(dilation));
  return at::empty(sizes, input.options(), format);
}

std::tuple<Tensor, Tensor, Tensor> allocate_backward(const Tensor& of_output, const Tensor& input,
                                                     const Tensor& weight,
                                                     at::OptionalIntArrayRef /*bias_sizes*/,
                                                     IntArrayRef stride, IntArrayRef padding,
                                                     IntArrayRef dilation, bool transposed,
                                                     IntArrayRef output_padding, int64_t groups,
                                                     std::array<bool, 3> wanted) {
  const auto format = check_and_choose_format(
      input, weight, {}, {stride, padding, dilation, transposed, output_padding, groups});
  return {wanted[0] ? at::empty_like(input, format) : Tensor(),
          wanted[1] ? at::empty_like(weight, format) : Tensor(),
          wanted[2] ? of_output.new_empty({of_output.size(1)}) : Tensor()};
}

}  // namespace

void add_convolution(StandIns& all) {
  all["aten::convolution"] = {.allocate = boxed(allocate_forward)};
  all["aten::convolution_backward"] = {.allocate = boxed(allocate_backward)};
}

}  // namespace lockstep::simulator
