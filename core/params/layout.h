#pragma once

#include <lockstep/core/params/bucket.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {

/// What a layout that acts during backward can ask of the code that coordinates backward.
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
  /// Sends a bucket of that model now.
  virtual void send(Replica& replica, Bucket& bucket) = 0;
};

/// How a model's weights, gradients and optimizer state are spread over the ranks. There is one
/// layout for each `Sharding`, with its own buckets and gradients. No other code asks which one is
/// in use.
class Layout {
 public:
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;
  virtual ~Layout() = default;

  const std::vector<std::unique_ptr<Bucket>>& buckets() const { return buckets_; }
  /// Collective. Makes buckets for parameters that have none yet, and returns them. Their order and
  /// sizes depend on the parameters and the options alone.
  std::vector<Bucket*> add_buckets(const std::vector<Parameter*>& parameters);

  /// Called once the model's hooks are in place. `driver` outlives the result.
  virtual Scope attach(BackwardDriver& /*driver*/) { return nullptr; }
  /// Backward has ended. That is collective unless it `has_thrown`.
  virtual void end_backward(bool /*has_thrown*/) {}
  /// Divides the summed gradients, or leaves that to the optimizer. Returns what they still have to
  /// be divided by.
  virtual double divide(double divisor) = 0;

  /// Adds a late check that the ranks have written alike to weights of which each keeps a slice.
  virtual void check_writes() {}

  /// Throws unless an optimizer can step without this trainable parameter.
  virtual void check_left_out(const Parameter& /*parameter*/) const {}
  /// How the ranks' sums of squares of their shards combine into that of the whole gradient.
  virtual Reduce combine_squares() const = 0;
  /// Collective. Comes before the optimizer asks for any weights, with the learning rates of its
  /// groups. Returns whether the step is about to overwrite weights that a rank has edited.
  virtual bool begin_step(const std::vector<double>& /*rates*/) { return false; }
  /// The flattened shard of a parameter that this rank's optimizer updates.
  virtual at::Tensor own_weights(Parameter& parameter) = 0;
  /// The other ranks' copies of that shard, if this rank can write them. The optimizer then must,
  /// and so spares them a collective. All ranks ask for the same parameters.
  virtual std::vector<at::Tensor> take_mirrors(Parameter& /*parameter*/) { return {}; }
  /// The optimizer has updated that shard.
  virtual void store(Parameter& parameter, const at::Tensor& own_weights) = 0;
  /// Collective. Gives every rank the new weights that it should hold.
  virtual void end_step() {}
  /// Describes a flat tensor of optimizer state that corresponds to `own_weights`.
  virtual TensorShard shard_of_state(const Parameter& parameter,
                                     const at::Tensor& values) const = 0;

  /// Collective. Every rank has all weights while the result lives. It is null if `fits` refuses
  /// the bytes that this takes.
  virtual Scope unshard(const std::function<bool(int64_t)>& /*fits*/) {
    return defer([] {});
  }

 protected:
  explicit Layout(Replica& replica) : replica_(replica) {}

  virtual std::unique_ptr<Bucket> make_bucket(std::vector<Parameter*> parameters) = 0;

  Replica& replica_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
};

/// Collective. Gives each parameter its `Gradient`. A layout that shards weights takes their values
/// from `weights`, or else from rank 0.
std::shared_ptr<Layout> make_layout(Replica& replica, const nn::Weights& weights);
std::shared_ptr<Layout> make_replicated_layout(Replica& replica);

}  // namespace lockstep::detail
