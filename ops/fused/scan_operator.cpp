// torch.ops.lockstep, for Python and TorchScript.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <lockstep/ops/scan.h>

namespace lockstep::models {
namespace {

using at::Tensor;

Tensor scan_operator(const Tensor& u, const Tensor& delta, const Tensor& A, const Tensor& B,
                     const Tensor& C, const Tensor& D, const Tensor& delta_bias) {
  return cross_scan({u, delta, A, B, C, D, delta_bias});
}

// The kernel reads the two large inputs in 16 bits. The state and the result stay in fp32.
Tensor scan_under_autocast(const Tensor& u, const Tensor& delta, const Tensor& A, const Tensor& B,
                           const Tensor& C, const Tensor& D, const Tensor& delta_bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto cast = [](const Tensor& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), tensor,
                                     at::kCUDA);
  };
  return cross_scan({cast(u), cast(delta), A, B, C, D, delta_bias});
}

std::vector<Tensor> sequence_operator(const Tensor& u, const Tensor& delta, const Tensor& A,
                                      const Tensor& B, const Tensor& C,
                                      const std::optional<Tensor>& D,
                                      const std::optional<Tensor>& delta_bias, bool delta_softplus,
                                      bool return_last_state) {
  Tensor last;
  const Tensor y = sequence_scan(
      {u, delta, A, B, C, D.value_or(Tensor()), delta_bias.value_or(Tensor()), delta_softplus},
      return_last_state ? &last : nullptr);
  return return_last_state ? std::vector{y, last} : std::vector{y};
}

}  // namespace

TORCH_LIBRARY(lockstep, library) {
  library.def(
      "cross_scan(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, "
      "Tensor delta_bias) -> Tensor");
  library.impl("cross_scan", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(scan_operator));
  library.impl("cross_scan", c10::DispatchKey::AutocastCUDA, TORCH_FN(scan_under_autocast));
  library.def(
      "selective_scan(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, "
      "Tensor? delta_bias, bool delta_softplus, bool return_last_state) -> Tensor[]");
  library.impl("selective_scan", c10::DispatchKey::CompositeImplicitAutograd,
               TORCH_FN(sequence_operator));
}

}  // namespace lockstep::models
