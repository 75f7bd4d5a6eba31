// Synchronised BatchNorm, with one collective each way. CUDA has operators for it in fp32, and any
// other device or dtype takes the same steps in plain ones.
#include <ATen/OpMathType.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/transform/sync.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What forward gives, with the statistics of the whole batch.
struct Normalized {
  at::Tensor y;
  at::Tensor mean;
  at::Tensor inverse_std;
  /// The number of values in a channel.
  at::Tensor count;
};

// All ranks take the same path, since this looks only at the device and the layer's dtype.
bool has_cuda_operators(const at::Tensor& weight, const at::Tensor& running_mean) {
  return weight.is_cuda() && weight.scalar_type() == at::kFloat &&
         (!running_mean.defined() || running_mean.scalar_type() == at::kFloat);
}

at::Tensor in_a_fast_layout(const at::Tensor& x) { return x.contiguous(x.suggest_memory_format()); }

// Counts seldom change from step to step, so the GPU's copies are kept.
void upload_counts(SyncedLayer::Counts& known, std::vector<int64_t> by_rank, c10::Device device) {
  if (known.by_rank == by_rank) return;
  const c10::InferenceMode for_any_later_use(false);
  const auto upload = [&](const at::Tensor& values) {
    return values.pin_memory().to(device, /*non_blocking=*/true);
  };
  const at::Tensor all = at::tensor(by_rank);
  const at::Tensor ranks = all.nonzero().flatten();
  known = {std::move(by_rank), all.sum().item<int64_t>(),
           upload(all.index_select(0, ranks).to(at::kFloat)),
           ranks.numel() < all.numel() && ranks.numel() > 0 ? upload(ranks) : at::Tensor(),
           upload(all.sum(0, true).clamp(1, INT32_MAX).to(at::kInt))};
}

Normalized forward_on_cuda(SyncedLayer& layer, const at::Tensor& input, const NormArguments& norm) {
  const at::Tensor x = in_a_fast_layout(input);
  const int64_t channels = x.size(1);
  const int64_t count = x.numel() / channels;
  const auto statistics = [&] {
    const auto [mean, inverse_std] = at::batch_norm_stats(x, norm.eps);
    return at::cat({mean, inverse_std});
  };
  const at::Tensor own = count > 0 ? statistics() : norm.weight.new_zeros({2 * channels});
  at::Tensor all = norm.weight.new_empty({layer.group.size(), 2 * channels});
  // The counts travel between the hosts with the call, so nobody has to wait for the GPU.
  const auto notes = std::make_shared<std::vector<std::string>>();
  layer.group.communicator()
      .post({Collective::Kind::all_gather, own, all.view(-1)},
            {.label = layer.label, .note = wire::pack(count)}, notes)
      .wait();
  std::vector<int64_t> by_rank;
  for (const std::string& note : *notes) wire::unpack(note, by_rank.emplace_back());
  upload_counts(layer.counts, std::move(by_rank), x.device());
  const SyncedLayer::Counts& counts = layer.counts;
  if (counts.total == 0)
    return {x.clone(), own.narrow(0, 0, channels), own.narrow(0, channels, channels),
            counts.total_on_device};

  // The operator would divide by a count of zero.
  if (counts.ranks_with_values.defined()) all = all.index_select(0, counts.ranks_with_values);
  const auto running = [&](const at::Tensor& buffer) {
    return counts.total > 1 && buffer.defined() ? buffer.variable_data() : at::Tensor();
  };
  // The operator uses only the dtype of its first argument, which has to be that of the counts.
  const auto [mean, inverse_std] = at::batch_norm_gather_stats_with_counts(
      norm.weight.detach(), all.narrow(1, 0, channels), all.narrow(1, channels, channels),
      running(norm.running_mean), running(norm.running_var), norm.momentum, norm.eps,
      counts.of_those_ranks);
  return {count > 0 ? at::batch_norm_elemt(x, norm.weight, norm.bias, mean, inverse_std, norm.eps)
                    : x.clone(),
          mean, inverse_std, counts.total_on_device};
}

variable_list backward_on_cuda(const SyncedLayer& layer, const at::Tensor& of_output,
                               const at::Tensor& input, const at::Tensor& weight,
                               const Normalized& batch) {
  const at::Tensor x = in_a_fast_layout(input);
  const at::Tensor dy = of_output.contiguous(x.suggest_memory_format());
  const auto [plain, centred, of_weight, of_bias] = at::batch_norm_backward_reduce(
      dy, x, batch.mean, batch.inverse_std, weight, true, true, true);
  const at::Tensor sums = at::cat({plain, centred});
  layer.coordinator->sum_gradients(sums, layer.label + ", backward");
  const std::vector<at::Tensor> halves = sums.chunk(2);
  return {at::batch_norm_backward_elemt(dy, x, batch.mean, batch.inverse_std, weight, halves[0],
                                        halves[1], batch.count),
          of_weight, of_bias};
}

// Each rank takes its own mean and variance, which is stable. In double they combine in one sum.
Normalized plain_forward(const SyncedLayer& layer, const at::Tensor& x, const NormArguments& norm) {
  const at::ScalarType dtype = norm.weight.scalar_type();
  const at::Tensor sums = x.new_zeros({3, x.size(1)}, at::kDouble);
  if (x.numel() > 0) {
    const auto [mean, variance] = at::batch_norm_update_stats(x.to(dtype), {}, {}, 0);
    sums[0].copy_(mean);
    sums[1].copy_(variance).addcmul_(sums[0], sums[0]);
    sums[2].fill_(1);
    sums.mul_(x.numel() / x.size(1));
  }
  layer.group.communicator().run({Collective::Kind::all_reduce, sums, sums},
                                 {.label = layer.label});
  const at::Tensor moments = sums / sums[2].clamp_min(1);
  const at::Tensor mean = moments[0].to(dtype);
  const at::Tensor variance = (moments[1] - moments[0].square()).clamp_min(0).to(dtype);
  const at::Tensor count = sums[2][0].to(dtype);
  if (norm.running_mean.defined()) {
    // The host does not know the count, so a batch too small to measure is left out by arithmetic.
    const at::ScalarType stored = norm.running_mean.scalar_type();
    const at::Tensor weight = (count > 1).to(stored) * norm.momentum;
    const at::Tensor unbiased = variance * count / (count - 1).clamp_min(1);
    norm.running_mean.variable_data().lerp_(mean.to(stored), weight);
    norm.running_var.variable_data().lerp_(unbiased.to(stored), weight);
  }
  const auto normalize = [&] {
    return at::native_batch_norm(x, norm.weight, norm.bias, mean, variance, false, 0, norm.eps);
  };
  return {x.numel() > 0 ? std::get<0>(normalize()) : x.clone(), mean, (variance + norm.eps).rsqrt(),
          count};
}

std::vector<int64_t> per_channel_shape(const at::Tensor& x) {
  std::vector<int64_t> shape(x.dim() - 1, 1);
  shape[0] = -1;
  return shape;
}

// Σ dy·x̂ and Σ dy are this rank's gradients of the weight and the bias. The input's gradient needs
// them over all ranks.
variable_list plain_backward(const SyncedLayer& layer, const at::Tensor& dy, const at::Tensor& x,
                             const at::Tensor& weight, const Normalized& batch) {
  const auto [none, of_weight, of_bias] = at::native_batch_norm_backward(
      dy, x, weight, {}, {}, batch.mean, batch.inverse_std, true, 0, {false, true, true});
  const at::Tensor means = at::stack({of_weight, of_bias});
  layer.coordinator->sum_gradients(means, layer.label + ", backward");
  means.div_(batch.count.clamp_min(1));
  const std::vector<int64_t> shape = per_channel_shape(x);
  const at::Tensor gain = weight * batch.inverse_std;
  const at::Tensor slope = -gain * batch.inverse_std * means[0];
  const at::Tensor of_x = (x - batch.mean.view(shape))
                              .mul_(slope.view(shape))
                              .sub_((gain * means[1]).view(shape))
                              .addcmul_(dy, gain.view(shape));
  return {of_x.to(x.scalar_type()), of_weight, of_bias};
}

// The same gradients from operators that have derivatives of their own. It is slower, and serves
// `create_graph`.
variable_list differentiable_backward(const SyncedLayer& layer, const at::Tensor& of_output,
                                      const at::Tensor& input, const at::Tensor& weight,
                                      const at::Tensor& count, double eps) {
  const std::vector<int64_t> shape = per_channel_shape(input);
  const auto own_sum = [&](const at::Tensor& values) {
    return values.transpose(0, 1).flatten(1).sum(1);
  };
  const auto mean = [&](const at::Tensor& sum) {
    const at::Tensor total = differentiable_sum(layer.group, sum, layer.label + ", backward");
    return (total / count.clamp_min(1)).view(shape);
  };
  const auto mean_gradient = [&](const at::Tensor& sum) {
    const at::Tensor total =
        sum_of_gradients(layer.group, sum, layer.label + ", backward", /*is_in_loss=*/false);
    return (total / count.clamp_min(1)).view(shape);
  };
  const at::Tensor x = input.to(weight.scalar_type());
  const at::Tensor dy = of_output.to(weight.scalar_type());
  const at::Tensor centered = x - mean(own_sum(x));
  const at::Tensor inverse_std = (mean(own_sum(centered.square())) + eps).rsqrt();
  const at::Tensor normalized = centered * inverse_std;
  const at::Tensor of_weight = own_sum(dy * normalized);
  const at::Tensor of_bias = own_sum(dy);
  const at::Tensor shifted = dy - mean_gradient(of_bias);
  const at::Tensor of_x =
      weight.view(shape) * inverse_std * (shifted - normalized * mean_gradient(of_weight));
  return {of_x.to(input.scalar_type()), of_weight, of_bias};
}

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  struct Call {
    std::shared_ptr<SyncedLayer> layer;
    double eps;
    bool on_cuda;
    Scope expects_collectives = layer->coordinator->expect_collectives();
  };

  // The weight and the bias are arguments of their own, so that autograd sees them.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& /*bias*/, const NormArguments* norm,
                            const std::shared_ptr<SyncedLayer>& layer) {
    const bool on_cuda = has_cuda_operators(weight, norm->running_mean);
    Saved<Call>::put(context, {layer, norm->eps, on_cuda});
    const Normalized batch =
        on_cuda ? forward_on_cuda(*layer, x, *norm) : plain_forward(*layer, x, *norm);
    context->save_for_backward({x, weight, batch.mean, batch.inverse_std, batch.count});
    return batch.y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& of_output) {
    const Call& call = Saved<Call>::get(context);
    const variable_list saved = context->get_saved_variables();
    const auto [x, weight] = std::tie(saved[0], saved[1]);
    const Normalized batch{{}, saved[2], saved[3], saved[4]};
    variable_list gradients;
    if (at::GradMode::is_enabled()) {
      gradients =
          differentiable_backward(*call.layer, of_output[0], x, weight, batch.count, call.eps);
    } else if (const PlainOperators plain; x.numel() > 0) {
      gradients = (call.on_cuda ? backward_on_cuda : plain_backward)(*call.layer, of_output[0], x,
                                                                     weight, batch);
    } else {
      call.layer->coordinator->all_reduce(weight.new_zeros({2 * weight.size(0)}),
                                          call.layer->label + ", backward");
      gradients = {at::empty_like(x), at::zeros_like(weight), at::zeros_like(weight)};
    }
    gradients.resize(5);
    return gradients;
  }
};

}  // namespace

at::Tensor sync_batch_norm(const std::shared_ptr<SyncedLayer>& layer, const at::Tensor& x,
                           NormArguments norm) {
  const at::Tensor of_layer = norm.running_mean.defined() ? norm.running_mean : norm.weight;
  if (x.dim() < 2 || x.size(1) != of_layer.numel()) {
    throw std::invalid_argument(c10::str(layer->label, " has ", of_layer.numel(),
                                         " channels, but its input is ", x.sizes(), "."));
  }
  // A rank that is alone has the whole batch, and LibTorch's own operator is faster.
  if (layer->group.size() == 1 && x.numel() > x.size(1)) {
    const auto in_layers_dtype = [&](const at::Tensor& given) {
      return given.defined() ? given.to(of_layer.scalar_type()) : given;
    };
    return at::native::batch_norm(x, in_layers_dtype(norm.weight), in_layers_dtype(norm.bias),
                                  norm.running_mean, norm.running_var, true, norm.momentum,
                                  norm.eps, at::globalContext().userEnabledCuDNN());
  }
  const at::ScalarType dtype = at::toOpMathType(of_layer.scalar_type());
  norm.weight = norm.weight.defined() ? norm.weight.to(dtype) : x.new_ones({x.size(1)}, dtype);
  norm.bias = norm.bias.defined() ? norm.bias.to(dtype) : x.new_zeros({x.size(1)}, dtype);
  return SyncBatchNorm::apply(x, norm.weight, norm.bias, &norm, layer);
}

}  // namespace lockstep::detail
