#include <fmt/format.h>

#include <lockstep/core/backward/reducer.h>
#include <lockstep/core/model/forward_state.h>
#include <lockstep/core/port_check.h>

namespace lockstep {
namespace {

using detail::Parameter;

// Runs one backward from a clean slate, takes its gradients, and leaves no other trace.
std::vector<at::Tensor> gradients_of(detail::Reducer& reducer,
                                     const std::function<void()>& backward) {
  const detail::Replica& replica = reducer.replica();
  const auto zero_grad = [&] {
    reducer.zero_grad(/*set_to_none=*/true, [&] {
      for (const Parameter& each : replica.parameters) each.tensor.mutable_grad().reset();
    });
  };
  zero_grad();
  const Scope clean_up = detail::defer(zero_grad);
  detail::ForwardState(replica.model, replica.group.device()).run(backward);
  std::vector<at::Tensor> gradients;
  for (const Parameter& parameter : replica.parameters) {
    const at::Tensor& gradient = parameter.tensor.grad();
    const at::Tensor values = gradient.defined() ? gradient : at::zeros_like(parameter.tensor);
    // An accumulation that is still open has not been divided by its count yet.
    gradients.push_back(detail::as_real(values.detach().to_dense()).to(at::kDouble) /
                        reducer.totals().divisor());
  }
  return gradients;
}

double largest(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? 0 : tensor.abs().max().item<double>();
}

}  // namespace

void check_port(DistributedDataParallel& ddp, int64_t samples,
                const std::function<void(Share)>& forward_backward, double tolerance, Site site) {
  const detail::Replica& replica = *ddp.replica();
  const ProcessGroup& group = replica.group;
  // A `DataParallel` takes the whole batch, and splits it by itself.
  const Share own =
      replica.sees_whole_batch ? Share{0, samples} : share_of(samples, group.rank(), group.size());
  const auto split = gradients_of(*ddp.reducer(), [&] { forward_backward(own); });
  const auto whole = gradients_of(*ddp.reducer(), [&] {
    const Scope local = ddp.no_sync();
    const Scope alone = detail::enter_region(
        std::make_shared<detail::Region>(detail::Region{group, /*is_split=*/false, false}));
    forward_backward({0, samples});
  });

  group.together(
      [&] {
        double scale = 0;
        for (const at::Tensor& gradient : whole) scale = std::max(scale, largest(gradient));
        if (scale == 0) throw std::invalid_argument("check_port saw no gradient. Call backward.");
        for (const Parameter& parameter : replica.parameters) {
          const double error = largest(split[parameter.index] - whole[parameter.index]);
          // A gradient that is zero in theory, like a bias before BatchNorm, is all rounding.
          const double size = std::max(largest(whole[parameter.index]), 1e-2 * scale);
          if (error <= tolerance * size) continue;
          throw std::runtime_error(fmt::format(
              "check_port: the gradient of \"{}\" differs by {:.2g} (of {:.2g}) between {} ranks "
              "and one. Usual causes: loss.backward() on unequal shares (use ddp.backward_mean), a "
              "loss that sums or that compares samples, a model that mixes the rows of a batch, "
              "dropout.",
              parameter.name, error, size, group.size()));
        }
      },
      site);
}

}  // namespace lockstep
