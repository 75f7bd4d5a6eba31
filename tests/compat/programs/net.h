// A model made of lockstep's parts, and the same model in plain LibTorch for one process.
#pragma once

#include "checks.h"

namespace compat {

struct ResidualImpl : nn::Module, nn::Block {
  ResidualImpl()
      : gain(declare("gain", {4}, nn::constant(0.5))),
        linear(register_module("linear", nn::Linear(4, 4))) {}

  Tensor forward(const Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      ++runs;
      return in[0] + gain * linear(in[0]).tanh();
    });
  }

  Tensor gain;
  nn::Linear linear;
  int runs = 0;
};
TORCH_MODULE(Residual);

struct NetImpl : torch::nn::Module {
  explicit NetImpl(int64_t outputs = 2)
      : first(register_module("first", Residual())),
        second(register_module("second", Residual())),
        head(register_module("head", nn::Linear(4, outputs))) {}

  Tensor forward(const Tensor& x) { return head(second(first(x))); }

  Residual first;
  Residual second;
  nn::Linear head;
};
TORCH_MODULE(Net);

/// Two ranks get uneven shares of these.
inline constexpr int64_t kRows = 5;

inline Tensor rows(int step, lockstep::Share share = {0, kRows}) {
  return pattern({kRows, 4}, step).narrow(0, share.begin, share.size);
}

inline lockstep::Share own_share(const ProcessGroup& group) {
  return lockstep::share_of(kRows, group.rank(), group.size());
}

inline Tensor loss_sum(const Tensor& output) { return (output - 1).square().sum(); }

inline void backward_own_share(const ProcessGroup& group, DistributedDataParallel& ddp, Net& net,
                               int step) {
  const lockstep::Share share = own_share(group);
  expect(ddp.backward(loss_sum(net(rows(step, share))), share.size) == kRows);
}

/// Each one starts with the same weights.
inline Net make_net() {
  Net net;
  const at::NoGradGuard no_grad;
  int phase = 0;
  for (const Tensor& parameter : net->parameters()) {
    parameter.copy_(pattern(parameter.sizes(), ++phase) / 2);
  }
  return net;
}

struct PlainNet {
  PlainNet() {
    for (const auto& [name, weight] : weights) parameters.push_back(weight.requires_grad_());
  }

  /// Of the mean loss over the whole batch.
  void backward(int step) const {
    const auto linear = [&](const Tensor& x, const std::string& name) {
      return at::linear(x, weights.at(name + ".weight"), weights.at(name + ".bias"));
    };
    Tensor x = rows(step);
    for (const std::string block : {"first", "second"}) {
      x = x + weights.at(block + ".gain") * linear(x, block + ".linear").tanh();
    }
    (loss_sum(linear(x, "head")) / kRows).backward();
  }

  NamedTensors weights = copy_state(*make_net());
  std::vector<Tensor> parameters;
};

/// Collective.
inline void expect_weights(const ProcessGroup& group, const Net& net, const NamedTensors& wanted,
                           double tolerance = 1e-4, Line line = Line::current()) {
  for (const auto& item : net->named_parameters()) {
    expect_close(lockstep::whole_parameter(group, item.value()), wanted.at(item.key()), tolerance,
                 line);
  }
}

inline void expect_gradients(const Net& net, const PlainNet& plain, Line line = Line::current()) {
  for (const auto& item : net->named_parameters()) {
    expect_close(item.value().grad(), plain.weights.at(item.key()).grad(), 1e-4, line);
  }
}

}  // namespace compat
