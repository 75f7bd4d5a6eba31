#pragma once

#include "core/programs/run.h"

namespace lockstep::test::programs {

using Tensors = std::vector<Tensor>;

inline constexpr double kClipNorm = 0.3;

/// The user's side of a program, which is the same with and without lockstep.
class Loop {
 public:
  explicit Loop(const Program& program) : program_(program) {}
  virtual ~Loop() = default;

  Outcome run();

 protected:
  virtual void attach() = 0;
  virtual void backward(const Batch& batch, bool syncs, bool perturbs) = 0;
  virtual void take_step(bool has_nan) = 0;
  virtual void unscale() {}
  virtual void resume() = 0;
  virtual void edit_on_one_rank(const Tensor& /*weight*/) {}
  virtual Outcome finish() = 0;

  void build_model(int seed);
  torch::optim::AdamWOptions adamw_options() const;

  /// Without repeats, and without the stem, which joins in a group of its own.
  Tensors parameters(bool with_stem) const;
  void make_stock_optimizer();

  /// Forward and backward, with the recovery from a failure.
  void run_micro_batch(const Tensor& rows, const MicroBatch& micro, bool uses_lockstep,
                       const std::function<void(const Tensor&)>& backward);
  Tensor rows_of(const MicroBatch& micro) const;

  /// While the result lives, the weights are those at which this rank takes its gradients.
  Scope perturb(int rank) const;

  const Program& program_;
  std::shared_ptr<RandomModel> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  bool has_stem_group_ = false;

 private:
  void zero_grad(const ZeroGrad& how);
  Tensor target_of(const Step& step) const;
  void edit_gradient(const Step& step);
  void add_stem_group();
  Tensor other_values(const Tensor& like, size_t seed) const;
  void act(const Step& step);

  Tensor held_gradient_;
};

}  // namespace lockstep::test::programs
