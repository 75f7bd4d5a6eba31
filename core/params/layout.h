#pragma once

#include <deque>

#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {

/// What a layout that acts during backward can ask of the code that coordinates it.
class BackwardDriver {
 public:
  virtual ~BackwardDriver() = default;

  /// From forward: backward may make collective calls of its own, for as long as the result lives.
  virtual Scope expect_collectives() = 0;
  /// From inside a backward that accumulates gradients: it has reached this model.
  virtual void reach(Replica& replica) = 0;
  /// From inside backward. While the result lives, the current stream is the one that this backward
  /// fills and sends all its buckets on.
  virtual Scope on_bucket_stream() = 0;
};

/// How a model's weights, gradients and optimizer state are spread over the ranks. There is one
/// layout for each `Sharding`, and no other code asks which one is in use.
class Layout {
 public:
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;
  virtual ~Layout() = default;

  const std::vector<std::unique_ptr<Bucket>>& buckets() const { return buckets_; }
  /// Collective. Makes buckets for parameters that have none yet, and returns them.
  std::vector<Bucket*> add_buckets(const std::vector<ParameterState*>& parameters);

  /// Whether every rank ends up with the whole reduced gradient, so that `.grad` can show it.
  virtual bool shows_reduced_gradients() const = 0;

  /// Called once the model's hooks are in place. `driver` outlives the result.
  virtual Scope attach(BackwardDriver& /*driver*/) { return nullptr; }
  /// Collective. Backward has ended.
  virtual void end_backward() {}
  /// Backward has thrown.
  virtual void abandon_backward() {}

  /// The bytes that `unshard` takes.
  virtual int64_t unsharded_bytes() const { return 0; }
  /// Collective. Every rank has all weights while the result lives.
  virtual Scope unshard() { return nullptr; }

  /// Collective. Comes before the optimizer asks for any weights, with the learning rates of its
  /// groups. If the step could hide that the ranks differ, this compares them.
  virtual void begin_step(const std::vector<double>& /*rates*/) {}
  /// The flattened shard of a parameter that this rank's optimizer updates.
  virtual at::Tensor own_weights(ParameterState& parameter) = 0;
  /// The other ranks' copies of that shard, if this rank can write them. The optimizer then must,
  /// and so spares them a collective. All ranks ask for the same parameters.
  virtual std::vector<at::Tensor> take_mirrors(ParameterState& /*parameter*/) { return {}; }
  /// The optimizer has updated that shard.
  virtual void store(ParameterState& /*parameter*/, const at::Tensor& /*own_weights*/) {}
  /// Collective. Gives every rank the new weights that it should hold.
  virtual void end_step() {}
  /// Describes a flat tensor of optimizer state that corresponds to `own_weights`.
  virtual TensorShard shard_of_state(const ParameterState& parameter,
                                     const at::Tensor& values) const = 0;

 protected:
  explicit Layout(Replica& replica) : replica_(replica) {}

  virtual std::unique_ptr<Bucket> make_bucket(std::vector<ParameterState*> parameters) = 0;

  Replica& replica_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
};

/// Collective. A layout that shards weights takes their values from `weights`, or else from rank 0.
std::shared_ptr<Layout> make_layout(Replica& replica, const nn::Weights& weights);

/// The options that must be the same on all ranks, as text.
std::string describe(const DataParallelOptions& options);

}  // namespace lockstep::detail
