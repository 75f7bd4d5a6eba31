#pragma once

#include "core/programs/program.h"
#include "support/twins.h"

namespace lockstep::test::programs {

inline constexpr int64_t kWidth = 6;

/// What a backward throws when its micro-batch says so.
struct PretendedFailure : std::runtime_error {
  PretendedFailure() : std::runtime_error("pretended failure") {}
};

class RandomBlock : public torch::nn::Module, public nn::Block {
 public:
  RandomBlock(BlockKind kind, const RandomBlock* first, at::TensorOptions options);

  Tensor forward(const Tensor& x);

  BlockKind kind;
  nn::Linear up = register_module("up", nn::Linear(kWidth, kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(kWidth, kWidth));
  Tensor side_loss;

 private:
  Tensor body(const Tensor& x);
  Tensor mix(const Tensor& x) { return down(up(x).tanh()); }

  nn::BatchNorm norm_{nullptr};
  Tensor weight_;
  Tensor* buffer_ = nullptr;
};

/// A stem, the program's blocks in any order, and a head.
class RandomModel : public torch::nn::Module {
 public:
  explicit RandomModel(const Program& program);

  /// A sum over the rows. With `uses_lockstep`, blocks that the path recomputes are recomputed.
  Tensor loss_sum(const Tensor& rows, const MicroBatch& micro, bool throws, bool uses_lockstep);

  /// It is frozen at first, and in no parameter group.
  nn::Linear stem = register_module("stem", nn::Linear(kWidth, kWidth));

 private:
  std::vector<std::shared_ptr<RandomBlock>> blocks_;
  nn::Linear head_ = register_module("head", nn::Linear(kWidth, 3));
};

at::ScalarType dtype_of_weights(const Program& program);

}  // namespace lockstep::test::programs
