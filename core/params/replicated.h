#pragma once

#include <lockstep/core/params/layout.h>

namespace lockstep::detail {

/// `Sharding::none`. Gradients are all-reduced, and every rank takes the whole optimizer step on
/// the parameters' own memory.
class Replicated final : public Layout {
 public:
  explicit Replicated(Replica& replica) : Layout(replica) {}

  bool shows_reduced_gradients() const override { return true; }
  at::Tensor own_weights(ParameterState& parameter) override;
  void store(ParameterState& parameter, const at::Tensor& own_weights) override;
  TensorShard shard_of_state(const ParameterState& parameter,
                             const at::Tensor& values) const override;

 private:
  std::unique_ptr<Bucket> make_bucket(std::vector<ParameterState*> parameters) override;
};

}  // namespace lockstep::detail
