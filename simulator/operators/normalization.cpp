// Batch normalisation, the pieces of SyncBatchNorm, and the backward of RMSNorm.
#include <ATen/ATen.h>

#include <lockstep/simulator/operators/stand_ins.h>

namespace lockstep::simulator {
namespace {

using at::Tensor;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// In eval mode CUDA returns the statistics that it used, and the CPU returns none.
Three native_forward(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& mean, const OptionalTensor& variance, bool training,
                     double momentum, double eps) {
  Three results =
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps);
  if (training) return results;
  return {std::get<0>(results), mean.value(), (variance.value() + eps).rsqrt()};
}

Four allocate_cudnn_forward(const Tensor& input, const Tensor& weight,
                            const OptionalTensor& /*bias*/, const OptionalTensor& /*mean*/,
                            const OptionalTensor& /*variance*/, bool training, double /*momentum*/,
                            double /*eps*/) {
  const auto statistic = [&] { return weight.new_empty({training ? input.size(1) : 0}); };
  return {at::empty_like(input, input.suggest_memory_format()), statistic(), statistic(),
          input.new_empty({0}, at::kByte)};
}

Four cudnn_forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                   const OptionalTensor& mean, const OptionalTensor& variance, bool training,
                   double momentum, double eps) {
  return std::tuple_cat(
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps),
      std::tuple(Tensor()));
}

Three allocate_cudnn_backward(const Tensor& input, const Tensor& /*of_output*/,
                              const Tensor& weight, const OptionalTensor& /*running_mean*/,
                              const OptionalTensor& /*running_var*/, const OptionalTensor& /*mean*/,
                              const OptionalTensor& /*inverse_std*/, double /*eps*/,
                              const Tensor& /*reserve*/) {
  return {at::empty_like(input, input.suggest_memory_format()), at::empty_like(weight),
          at::empty_like(weight)};
}

Three cudnn_backward(const Tensor& input, const Tensor& of_output, const Tensor& weight,
                     const OptionalTensor& running_mean, const OptionalTensor& running_var,
                     const OptionalTensor& mean, const OptionalTensor& inverse_std, double eps,
                     const Tensor& /*reserve*/) {
  return at::native_batch_norm_backward(of_output, input, weight, running_mean, running_var, mean,
                                        inverse_std, true, eps, {true, true, true});
}

Tensor by_channel(const Tensor& x) { return x.transpose(0, 1).flatten(1); }

// Lines a vector of channels up with an input.
Tensor along(const Tensor& channels, const Tensor& input) {
  std::vector<int64_t> shape(input.dim() - 1, 1);
  shape[0] = -1;
  return channels.reshape(shape);
}

Two statistics(const Tensor& input, double eps) {
  const auto [variance, mean] = at::var_mean(by_channel(input), 1, /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

Two gather_statistics(const Tensor& /*input*/, const Tensor& means, const Tensor& inverse_stds,
                      const OptionalTensor& running_mean, const OptionalTensor& running_var,
                      double momentum, double eps, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor shares = (counts / total).unsqueeze(1);
  const Tensor mean = (shares * means).sum(0);
  const Tensor variance = (shares * (inverse_stds.pow(-2) - eps + (means - mean).square())).sum(0);
  if (given(running_mean)) running_mean->lerp_(mean, momentum);
  if (given(running_var)) running_var->lerp_(variance * total / (total - 1), momentum);
  return {mean, (variance + eps).rsqrt()};
}

Tensor normalize(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                 const Tensor& mean, const Tensor& inverse_std, double /*eps*/) {
  const Tensor gain = given(weight) ? *weight * inverse_std : inverse_std;
  const Tensor scaled = (input - along(mean, input)) * along(gain, input);
  return given(bias) ? scaled + along(*bias, input) : scaled;
}

Four backward_sums(const Tensor& of_output, const Tensor& input, const Tensor& mean,
                   const Tensor& inverse_std, const OptionalTensor& /*weight*/, bool /*of_input*/,
                   bool /*of_weight*/, bool /*of_bias*/) {
  const Tensor plain = by_channel(of_output).sum(1);
  const Tensor centred = by_channel(of_output * (input - along(mean, input))).sum(1);
  return {plain, centred, centred * inverse_std, plain};
}

Tensor backward_input(const Tensor& of_output, const Tensor& input, const Tensor& mean,
                      const Tensor& inverse_std, const OptionalTensor& weight, const Tensor& plain,
                      const Tensor& centred, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = inverse_std.square() * centred / total;
  const Tensor gain = given(weight) ? *weight * inverse_std : inverse_std;
  return (of_output - along(plain / total, input) -
          (input - along(mean, input)) * along(slope, input)) *
         along(gain, input);
}

Two rms_norm_backward(const Tensor& of_output, const Tensor& input, at::IntArrayRef shape,
                      const Tensor& inverse_rms, const OptionalTensor& weight,
                      std::array<bool, 2> /*wanted*/) {
  const auto rows = [&](const Tensor& x) { return x.reshape({-1, c10::multiply_integers(shape)}); };
  const Tensor scale = inverse_rms.reshape({-1, 1});
  const Tensor normed = rows(input) * scale;
  const Tensor of_normed = rows(given(weight) ? of_output * *weight : of_output);
  return {(of_normed - normed * (of_normed * normed).mean(1, true)) * scale,
          (rows(of_output) * normed).sum(0)};
}

}  // namespace

void add_normalization(StandIns& all) {
  all["aten::native_batch_norm"] = {.compute = boxed(native_forward)};
  all["aten::_native_batch_norm_legit"] = {.compute = boxed(native_forward)};
  all["aten::cudnn_batch_norm"] = {boxed(allocate_cudnn_forward), boxed(cudnn_forward)};
  all["aten::cudnn_batch_norm_backward"] = {boxed(allocate_cudnn_backward), boxed(cudnn_backward)};
  all["aten::batch_norm_stats"] = {.compute = boxed(statistics)};
  all["aten::batch_norm_gather_stats_with_counts"] = {.compute = boxed(gather_statistics)};
  all["aten::batch_norm_elemt"] = {.compute = boxed(normalize)};
  all["aten::batch_norm_backward_reduce"] = {.compute = boxed(backward_sums)};
  all["aten::batch_norm_backward_elemt"] = {.compute = boxed(backward_input)};
  all["aten::_fused_rms_norm_backward"] = {.compute = boxed(rms_norm_backward)};
}

}  // namespace lockstep::simulator
