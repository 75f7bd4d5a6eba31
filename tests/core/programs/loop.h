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
  virtual RandomModel::Outputs forward(const Tensor& input, const MicroBatch& micro,
                                       bool throws) = 0;
  virtual Tensor criticize(const Tensor& outputs) { return critic_(outputs); }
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
  void run_micro_batch(const Tensor& rows, const MicroBatch& micro,
                       const std::function<void(const Tensor&)>& backward);
  Tensor rows_of(const MicroBatch& micro) const;

  /// While the result lives, the weights are those at which this rank takes its gradients.
  Scope perturb(int rank) const;

  const Program& program_;
  std::shared_ptr<RandomModel> model_;
  /// A second model, which takes a plain step of its own.
  torch::nn::Linear critic_{nullptr};
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  bool has_stem_group_ = false;

 private:
  Tensor loss_of(const Tensor& input, const MicroBatch& micro, bool throws);
  void note(const Tensor& metric);
  void step_critic(bool has_nan);
  void zero_grad(const ZeroGrad& how);
  Tensor target_of(const Step& step) const;
  void edit_gradient(const Step& step);
  void add_stem_group();
  Tensor other_values(const Tensor& like, size_t seed) const;
  void act(const Step& step);

  Tensor held_gradient_;
  /// What a loop on `DataParallel` has seen of whole batches.
  Outcome metrics_;
};

}  // namespace lockstep::test::programs
