#pragma once

#include <lockstep/comm/transport.h>

namespace lockstep::test {

/// Behaves as a GPU is allowed to: a result appears only when it is waited for, and until then the
/// output is garbage. So a missing wait, which a CPU would forgive, shows as a wrong result, and a
/// write to a tensor that is under way as an error.
class LateTransport final : public detail::Transport {
 public:
  explicit LateTransport(std::unique_ptr<Transport> inner) : inner_(std::move(inner)) {}

  detail::Transfer prepare(const detail::Collective& real) override {
    detail::Collective hidden = real;
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.tensor_data().as_strided({tensor.numel()}, {1}).view(at::kByte);
    };
    hidden.input = real.input.tensor_data().clone();
    hidden.output = real.input.is_same(real.output) ? hidden.input : at::empty_like(real.output);
    bytes(real.output).fill_(0xFF);  // NaN, in every floating-point dtype

    detail::Transfer transfer = inner_->prepare(hidden);
    transfer.join = [=, input_meanwhile = bytes(real.input).clone()] {
      if (!bytes(real.input).equal(input_meanwhile) ||
          !bytes(real.output).eq(0xFF).all().item<bool>()) {
        throw std::logic_error("a tensor was written to while a collective was using it");
      }
      bytes(real.output).copy_(bytes(hidden.output));
    };
    return transfer;
  }

 private:
  std::unique_ptr<Transport> inner_;
};

}  // namespace lockstep::test
