#pragma once

#include "support/testing.h"

namespace lockstep::test {

/// The same numbers on every rank, on its device.
inline Tensor numbers(at::IntArrayRef shape, uint64_t seed) {
  return torch::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed)).to(group().device());
}

inline Tensor rows(const Tensor& batch, Share share) {
  return batch.narrow(0, share.begin, share.size);
}
/// This rank's share of a batch.
inline Tensor own(const Tensor& batch) {
  return rows(batch, share_of(batch.size(0), rank(), ranks()));
}

/// A trunk with three heads.
struct Net : torch::nn::Module {
  Tensor features(const Tensor& x) { return torch::tanh(trunk(x)); }
  Tensor loss_sum(const Tensor& x, torch::nn::Linear& head) {
    return head(features(x)).square().sum();
  }
  Tensor loss_sum(const Tensor& x) { return loss_sum(x, a); }

  nn::Linear trunk = register_module("trunk", nn::Linear(6, 40));
  torch::nn::Linear a = register_module("a", torch::nn::Linear(40, 3));
  torch::nn::Linear b = register_module("b", torch::nn::Linear(40, 3));
  torch::nn::Linear c = register_module("c", torch::nn::Linear(40, 3));
};

/// `ours` starts from another seed on each rank, and is the one to attach. `alone` starts as rank
/// 0's does, and stands for the single process that sees every batch whole.
template <class Model = Net>
struct Twins {
  template <class... Arguments>
  explicit Twins(const Arguments&... arguments)
      : ours(make(rank(), arguments...)), alone(make(0, arguments...)) {}

  template <class... Arguments>
  static std::shared_ptr<Model> make(int seed, const Arguments&... arguments) {
    torch::manual_seed(seed);
    auto model = std::make_shared<Model>(arguments...);
    model->to(group().device());
    return model;
  }

  ::testing::AssertionResult same_gradients(double tolerance = 1e-5) const {
    const auto expected = alone->named_parameters();
    for (const auto& item : ours->named_parameters()) {
      auto result =
          close(item.value().grad(), expected[item.key()].grad(), tolerance, tolerance / 10);
      if (!result) return result << " in the gradient of " << item.key();
    }
    return ::testing::AssertionSuccess();
  }

  ::testing::AssertionResult same_weights(double tolerance = 1e-5) const {
    const auto found = nn::detail::state_dict(*ours);
    const auto expected = nn::detail::state_dict(*alone);
    auto verdict = ::testing::AssertionSuccess();
    for (size_t index = 0; index < found.size(); ++index) {
      // To the end, since this is collective.
      auto result = close(whole_parameter(group(), found[index].second), expected[index].second,
                          tolerance, tolerance / 10);
      if (verdict && !result) verdict = result << " in " << found[index].first;
    }
    return verdict;
  }

  std::shared_ptr<Model> ours;
  std::shared_ptr<Model> alone;
};

/// Small enough that every model has several.
inline DataParallelOptions small_buckets(Sharding sharding = Sharding::none) {
  return {.sharding = sharding, .bucket_bytes = 256};
}

/// Under plain SGD with these, any error in a gradient shows, and so does a step without one.
inline torch::optim::SGDOptions telling_sgd() {
  return torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1);
}

}  // namespace lockstep::test
