#include "port_check.h"

#include <fmt/format.h>

#include <lockstep/core/random_state.h>
#include <lockstep/core/reducer.h>

namespace lockstep {
namespace {

using detail::Reducer;

// Runs one backward from a clean slate, takes its gradients, and leaves no other trace.
std::vector<at::Tensor> gradients_of(Reducer& reducer, const std::function<void()>& backward) {
  torch::nn::Module& model = reducer.replica().model();
  detail::RandomState random(reducer.group().device());
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  for (const at::Tensor& buffer : model.buffers()) buffers.emplace_back(buffer, buffer.clone());
  model.zero_grad();
  reducer.discard();

  backward();

  // An exact accumulation that is still open has not been divided yet.
  const auto divisor = static_cast<double>(std::max<int64_t>(reducer.count(), 1));
  std::vector<at::Tensor> gradients;
  for (const detail::Slot& slot : reducer.slots()) {
    const at::Tensor& gradient = slot.parameter.grad();
    gradients.push_back(gradient.defined() ? gradient.to(at::kDouble) / divisor
                                           : at::zeros_like(slot.parameter, at::kDouble));
  }
  model.zero_grad();
  reducer.discard();
  for (const auto& [buffer, before] : buffers) buffer.variable_data().copy_(before);
  random.restore();
  return gradients;
}

double largest(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? 0 : tensor.abs().max().item<double>();
}

}  // namespace

void check_port(DistributedDataParallel& ddp, int64_t samples,
                const std::function<void(Share)>& forward_backward, double tolerance, Site site) {
  Reducer& reducer = *ddp.reducer();
  const ProcessGroup& group = reducer.group();
  if (reducer.sharding() != Sharding::none) {
    throw std::invalid_argument("check_port compares whole gradients. Run it with Sharding::none.");
  }
  const auto split = gradients_of(
      reducer, [&] { forward_backward(share_of(samples, group.rank(), group.size())); });
  const auto whole = gradients_of(reducer, [&] {
    const Scope local = ddp.no_sync();
    forward_backward({0, samples});
  });

  group.together(
      [&] {
        double scale = 0;
        for (const at::Tensor& gradient : whole) scale = std::max(scale, largest(gradient));
        if (scale == 0) throw std::invalid_argument("check_port saw no gradient. Call backward.");
        for (const detail::Slot& slot : reducer.slots()) {
          const double error = largest(split[slot.index] - whole[slot.index]);
          // A gradient that is zero in theory, like a bias before BatchNorm, is all rounding.
          const double size = std::max(largest(whole[slot.index]), 1e-2 * scale);
          if (error <= tolerance * size) continue;
          throw std::runtime_error(fmt::format(
              "check_port: the gradient of \"{}\" differs by {:.2g} (of {:.2g}) between {} ranks "
              "and one. Usual causes: loss.backward() on unequal shares (use ddp.backward), a loss "
              "that sums or that compares samples, BatchNorm that is not synchronised, dropout.",
              slot.name, error, size, group.size()));
        }
      },
      site);
}

}  // namespace lockstep
