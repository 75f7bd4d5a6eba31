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

  /// The head's output, and the blocks' side losses for each row.
  using Outputs = std::tuple<Tensor, std::vector<Tensor>>;

  /// With `uses_lockstep`, blocks that the path recomputes are recomputed.
  Outputs forward(const Tensor& input, const MicroBatch& micro, bool throws, bool uses_lockstep);

  /// It is frozen at first, and in no parameter group.
  nn::Linear stem = register_module("stem", nn::Linear(kWidth, kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, 3));

 private:
  std::vector<std::shared_ptr<RandomBlock>> blocks_;
};

at::ScalarType dtype_of_weights(const Program& program);

}  // namespace lockstep::test::programs
