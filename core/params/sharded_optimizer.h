#pragma once

#include <lockstep/core/params/layout.h>

namespace lockstep::detail {

/// `Sharding::optimizer`, known as ZeRO-1. Gradients are reduce-scattered, each rank steps its
/// slice of each bucket, and an all-gather makes the weights whole again. In shared memory, AdamW
/// writes the other ranks' copies as it steps.
class ShardedOptimizer : public Layout {
 public:
  explicit ShardedOptimizer(Replica& replica) : Layout(replica) {}

  bool shows_reduced_gradients() const override { return false; }
  void begin_step(const std::vector<double>& rates) override;
  at::Tensor own_weights(ParameterState& parameter) override;
  std::vector<at::Tensor> take_mirrors(ParameterState& parameter) override;
  void store(ParameterState& parameter, const at::Tensor& own_weights) override;
  void end_step() override;
  TensorShard shard_of_state(const ParameterState& parameter,
                             const at::Tensor& values) const override;

 private:
  class WeightsBucket;

  std::unique_ptr<Bucket> make_bucket(std::vector<ParameterState*> parameters) override;

  std::vector<WeightsBucket*> with_weights_;
  /// In this step: the parameters that the optimizer shares itself, and the buckets with others.
  std::set<const ParameterState*> mirrored_;
  std::set<const Bucket*> to_gather_;
  /// Those of all parameters after the last step.
  std::vector<WriteMark> marks_;
};

}  // namespace lockstep::detail
