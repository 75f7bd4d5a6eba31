#pragma once

#include "support/blocks.h"

namespace lockstep::test {

/// Two blocks with BatchNorm between two plain layers.
struct Classifier : torch::nn::Module {
  explicit Classifier(double dropout = 0)
      : first(register_module("first", std::make_shared<Residual>(dropout))),
        second(register_module("second", std::make_shared<Residual>(dropout))) {
    // A large eps keeps the statistics of two rows from amplifying rounding errors.
    first->norm->eps = second->norm->eps = 0.1;
  }

  Tensor features(const Tensor& x) { return second->forward(first->forward(stem(x))); }
  Tensor forward(const Tensor& x) { return head(features(x)); }

  torch::nn::Linear stem = register_module("stem", torch::nn::Linear(6, 20));
  std::shared_ptr<Residual> first;
  std::shared_ptr<Residual> second;
  nn::Linear head = register_module("head", nn::Linear(20, 3));
};

/// The rows of a tensor, each with its number as the target.
struct Rows : torch::data::Dataset<Rows> {
  explicit Rows(const Tensor& all) : all(all.cpu()) {}

  torch::data::Example<> get(size_t index) override {
    const auto row = static_cast<int64_t>(index);
    return {all[row], torch::tensor(row)};
  }
  std::optional<size_t> size() const override { return all.size(0); }

  Tensor all;
};

/// lockstep's loader over those rows, in their order.
inline auto shares_of(const Tensor& all, size_t batch_size) {
  return make_data_loader<torch::data::samplers::SequentialSampler>(
      group(), Rows(all).map(torch::data::transforms::Stack<>()), batch_size);
}

/// It compares all pairs of rows, so no sum over the ranks' shares gives it.
inline Tensor pair_loss(const Tensor& rows) { return rows.mm(rows.t()).logsumexp(1).mean(); }

/// What `work` throws, or else the checks that a GPU makes late.
inline std::string late_error_of(const DistributedDataParallel& ddp,
                                 const std::function<void()>& work) {
  return error_of([&] {
    work();
    ddp.check_replicas();
  });
}

class EachSharding : public ::testing::TestWithParam<Sharding> {};
inline auto all_shardings() {
  return ::testing::Values(Sharding::none, Sharding::optimizer, Sharding::full);
}

}  // namespace lockstep::test
