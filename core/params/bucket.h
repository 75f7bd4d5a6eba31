#pragma once

#include <lockstep/comm/communicator.h>
#include <lockstep/core/params/parameter.h>

namespace lockstep::detail {

/// Parameters of one dtype, whose gradients travel as one flat tensor. Each `Layout` derives its
/// own kind, which decides the collective and what this rank keeps.
///
/// Each parameter starts at a multiple of 64 elements, as does each rank's slice, because the fused
/// optimizers round differently when a tensor is cut elsewhere.
class Bucket {
 public:
  /// Posts a collective under that label.
  using Post = std::function<PendingWork(const Collective&, std::string_view)>;

  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  virtual ~Bucket() = default;

  const std::vector<Parameter*>& parameters() const { return parameters_; }
  /// Its name in errors and traces. The ranks must agree on it.
  const std::string& label() const { return label_; }
  /// Where the slice begins that this rank's optimizer works on.
  int64_t own_begin() const { return own_begin_; }
  /// This rank's gradients for the whole bucket, which the sums then replace.
  const at::Tensor& gradients() const { return gradients_; }
  /// If the optimizer is sharded: this rank's slice of the weights, and those copies of that slice
  /// on other ranks that this rank can write.
  const at::Tensor& own_weights() const { return own_weights_; }
  const std::vector<at::Tensor>& mirrors() const { return mirrors_; }

  /// Copies in the gradients that are waiting outside.
  void collect_gradients();
  /// Starts to sum the gradients over the ranks.
  void send(const Post& post);
  void wait();
  const std::optional<PendingWork>& in_flight() const { return in_flight_; }
  /// Collective, after `wait`. Adds what these parameters got after the bucket had left.
  virtual void sum_late(const std::vector<Parameter*>& late, const Post& post);

  /// After `wait`: this rank's part of a parameter's summed gradient.
  virtual at::Tensor own_gradient(const Parameter& parameter) const;
  /// After `wait`: turns the sums back into gradients of this rank, which add up to the same again.
  virtual void take_back() {}
  /// Frees the gradients that the bucket keeps from one backward to the next.
  virtual void drop_gradients() {}
  /// What this rank holds of a parameter between steps.
  virtual TensorShard resting_weights(Parameter& parameter) {
    return {parameter.tensor.variable_data()};
  }

  /// The reducer keeps these two for each backward.
  int64_t gradients_awaited = 0;
  bool has_left = false;

 protected:
  /// Gives the parameters their offsets, and cuts the bucket into `slices` equal parts.
  Bucket(std::vector<Parameter*> parameters, int slices);

  /// The buffer to be sent.
  virtual at::Tensor outgoing() { return gradients_; }
  /// The collective that sums this kind of bucket. By default it is a reduce-scatter.
  virtual Collective collective_for(const at::Tensor& input) const;
  /// Takes this rank's slice of a sum that did not arrive in `gradients_`.
  virtual void receive(const at::Tensor& sum) { own_slice(gradients_).copy_(sum); }
  at::Tensor own_slice(const at::Tensor& whole_buffer) const;

  std::vector<Parameter*> parameters_;
  Replica& replica_;
  Communicator& communicator_;
  at::ScalarType dtype_;
  int64_t elements_ = 0;
  at::Tensor gradients_;
  at::Tensor own_weights_;
  std::vector<at::Tensor> mirrors_;

 private:
  std::string label_;
  int64_t own_begin_ = 0;
  int64_t own_elements_ = 0;
  std::optional<PendingWork> in_flight_;
};

}  // namespace lockstep::detail
