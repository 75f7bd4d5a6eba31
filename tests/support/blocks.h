#pragma once

#include "support/twins.h"

namespace lockstep::test {

struct Residual : torch::nn::Module, nn::Block {
  explicit Residual(double dropout) : dropout(dropout) {}

  Tensor forward(const Tensor& x) {
    return run({x}, [this](const Tensors& in) {
      return in[0] + torch::dropout(norm(linear(in[0])).tanh(), dropout, is_training());
    });
  }

  /// Runs `work` where the block's weights can be used.
  void inside(const std::function<void()>& work) const {
    run({}, [&](const Tensors& /*none*/) {
      work();
      return Tensors();
    });
  }

  double dropout;
  nn::Linear linear =
      register_module("linear", nn::Linear(20, 20, nn::LinearOptions{.bias = false}));
  nn::BatchNorm norm = register_module("norm", nn::BatchNorm(20));
};

/// Blocks with BatchNorm, of which the first runs twice, and a head that lies outside them.
struct Tower : torch::nn::Module {
  explicit Tower(double dropout = 0)
      : first(register_module("first", std::make_shared<Residual>(dropout))),
        second(register_module("second", std::make_shared<Residual>(dropout))) {}

  Tensor loss_sum(const Tensor& x) {
    return head(first->forward(second->forward(first->forward(x)))).square().sum();
  }

  std::shared_ptr<Residual> first;
  std::shared_ptr<Residual> second;
  nn::Linear head = register_module("head", nn::Linear(20, 3));
};

}  // namespace lockstep::test
