#include "cuda_batch_norm.h"

#include <lockstep/comm/control/wire.h>

namespace lockstep::detail {
namespace {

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

}  // namespace

bool has_cuda_batch_norm(const at::Tensor& weight, const NormArguments& norm) {
  return weight.is_cuda() && weight.scalar_type() == at::kFloat &&
         (!norm.running_mean.defined() || norm.running_mean.scalar_type() == at::kFloat);
}

CudaBatchNorm cuda_batch_norm(SyncedLayer& layer, const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& bias, const NormArguments& norm) {
  const at::Tensor x = in_a_fast_layout(input);
  const int64_t channels = x.size(1);
  const int64_t count = x.numel() / channels;
  const auto statistics = [&] {
    const auto [mean, inverse_std] = at::batch_norm_stats(x, norm.eps);
    return at::cat({mean, inverse_std});
  };
  const at::Tensor own = count > 0 ? statistics() : weight.new_zeros({2 * channels});
  at::Tensor all = weight.new_empty({layer.group.size(), 2 * channels});
  // The counts travel between the hosts with the call, so nobody has to wait for the GPU to know
  // them.
  const auto notes = std::make_shared<std::vector<std::string>>();
  layer.group.communicator()
      .post({Collective::Kind::all_gather, own, all.view(-1)},
            {.label = layer.label, .note = wire::pack(count)}, notes)
      .wait();
  std::vector<int64_t> by_rank(notes->size());
  for (size_t rank = 0; rank < notes->size(); ++rank) wire::unpack((*notes)[rank], by_rank[rank]);
  upload_counts(layer.counts, std::move(by_rank), x.device());
  const SyncedLayer::Counts& counts = layer.counts;
  if (counts.total == 0)
    return {x.clone(), own.narrow(0, 0, channels), own.narrow(0, channels, channels),
            counts.total_on_device};

  // The operator would divide by a count of zero.
  if (counts.ranks_with_values.defined()) all = all.index_select(0, counts.ranks_with_values);
  const bool updates = counts.total > 1 && norm.running_mean.defined();
  const auto running = [&](const at::Tensor& buffer) {
    return updates ? buffer.variable_data() : at::Tensor();
  };
  // Of its first argument it takes only the dtype, which has to be that of the counts.
  const auto [mean, inverse_std] = at::batch_norm_gather_stats_with_counts(
      weight.detach(), all.narrow(1, 0, channels), all.narrow(1, channels, channels),
      running(norm.running_mean), running(norm.running_var), norm.momentum, norm.eps,
      counts.of_those_ranks);
  if (updates && norm.num_batches_tracked.defined()) norm.num_batches_tracked.add_(1);
  return {
      count > 0 ? at::batch_norm_elemt(x, weight, bias, mean, inverse_std, norm.eps) : x.clone(),
      mean, inverse_std, counts.total_on_device};
}

std::array<at::Tensor, 3> cuda_batch_norm_backward(const SyncedLayer& layer,
                                                   const at::Tensor& of_output,
                                                   const at::Tensor& input,
                                                   const at::Tensor& weight,
                                                   const CudaBatchNorm& saved) {
  const std::string label = layer.label + ", backward";
  if (input.numel() == 0) {
    layer.coordinator->all_reduce(weight.new_zeros({2 * weight.size(0)}), label);
    return {at::empty_like(input), at::zeros_like(weight), at::zeros_like(weight)};
  }
  const at::Tensor x = in_a_fast_layout(input);
  const at::Tensor dy = of_output.contiguous(x.suggest_memory_format());
  const auto [plain, centred, of_weight, of_bias] = at::batch_norm_backward_reduce(
      dy, x, saved.mean, saved.inverse_std, weight, true, true, true);
  const at::Tensor sums = at::cat({plain, centred});
  layer.coordinator->all_reduce(sums, label);
  const std::vector<at::Tensor> halves = sums.chunk(2);
  return {at::batch_norm_backward_elemt(dy, x, saved.mean, saved.inverse_std, weight, halves[0],
                                        halves[1], saved.count),
          of_weight, of_bias};
}

}  // namespace lockstep::detail
