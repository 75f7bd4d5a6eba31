#pragma once

#include <lockstep/core/params/replica.h>

namespace lockstep::detail {

/// This rank gets only a slice of the summed gradient. That stays in the bucket, and `.grad` stays
/// hidden until `zero_grad`.
class ShardedGradient : public Gradient {
 public:
  using Gradient::Gradient;

  bool is_used() const override;
  bool begin(const Start& start) override;
  void after_accumulate() override;
  void pause() override;
  void publish(bool used, double divisor) override;
  ReducedGradient reduced() const override;
  void step() override;
  void zero(bool set_to_none) override;
  void hide_zeros() override;

 protected:
  void refuse_graph();
  void forget_values() override;

 private:
  std::string why_hidden() const override;
  const char* why_unwritable() const override { return "sharded"; }
  void notice_assignment() override;
  void refuse_if_applied() const;
  bool has_values_to_send() const override { return is_pending() && grad().defined(); }

  /// Whether the gradient goes back to zeros if the accumulation's count is 0.
  bool began_as_zeros_ = false;
  /// If several reductions came without a `zero_grad`: this rank's slice of their total.
  at::Tensor total_;
  /// What the reduced gradient still has to be divided by.
  double divisor_ = 1;
};

/// `Sharding::optimizer`, known as ZeRO-1. Gradients are reduce-scattered, each rank steps its
/// slice of each bucket, and an all-gather makes the weights whole again. In shared memory, AdamW
/// writes the other ranks' copies as it steps.
class ShardedOptimizer : public Layout {
 public:
  explicit ShardedOptimizer(Replica& replica);

  // Only the optimizer sees these gradients, and its step divides for free.
  double divide(double divisor) override { return divisor; }
  void check_left_out(const Parameter& parameter) const override;
  Reduce combine_squares() const override { return Reduce::sum; }
  bool begin_step(const std::vector<double>& rates) override;
  at::Tensor own_weights(Parameter& parameter) override;
  std::vector<at::Tensor> take_mirrors(Parameter& parameter) override;
  void store(Parameter& parameter, const at::Tensor& own_weights) override;
  void end_step() override;
  TensorShard shard_of_state(const Parameter& parameter, const at::Tensor& values) const override {
    return parameter.shard(values);
  }

 protected:
  /// Adds a late check that the ranks have the same `sum_of_bits` for each of these buckets. It
  /// takes place only if they all name the same occasion.
  void expect_same_weights(const std::vector<std::pair<const Bucket*, at::Tensor>>& sums,
                           std::string_view occasion = {});

 private:
  class WeightsBucket;

  std::unique_ptr<Bucket> make_bucket(std::vector<Parameter*> parameters) override;

  std::vector<WeightsBucket*> weights_buckets_;
  /// In this step: the parameters that the optimizer writes to the other ranks itself, and the
  /// buckets that still need an all-gather.
  std::set<const Parameter*> mirrored_;
  std::set<const Bucket*> to_gather_;
  /// The marks of all parameters after the last step.
  std::vector<WriteMark> marks_;
  int64_t comparisons_ = 0;
};

}  // namespace lockstep::detail
