#pragma once

#include <lockstep/core/params/layout.h>

namespace lockstep::detail {

/// `Sharding::optimizer`, known as ZeRO-1. Gradients are reduce-scattered, each rank steps its
/// slice of each bucket, and an all-gather makes the weights whole again.
class ShardedOptimizer : public Layout {
 public:
  explicit ShardedOptimizer(Replica& replica) : Layout(replica) {}

  bool shows_reduced_gradients() const override { return false; }
  void begin_step(const std::vector<double>& rates) override;
  at::Tensor own_weights(ParameterState& parameter) override;
  void end_step() override;
  TensorShard shard_of_state(const ParameterState& parameter,
                             const at::Tensor& values) const override;

 protected:
 private:
  class WeightsBucket;

  std::unique_ptr<Bucket> make_bucket(std::vector<ParameterState*> parameters) override;

  std::vector<WeightsBucket*> with_weights_;
  /// Those of all parameters after the last step.
  std::vector<WriteMark> marks_;
};

}  // namespace lockstep::detail
