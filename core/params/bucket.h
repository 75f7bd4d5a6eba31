#pragma once

#include <lockstep/comm/communicator.h>
#include <lockstep/core/params/parameter_state.h>

namespace lockstep::detail {

/// Parameters of one dtype, whose gradients travel as one flat tensor. Each `Layout` derives its
/// own kind, which decides the collective and what this rank keeps.
///
/// Each parameter starts at a multiple of 64 elements, as does each rank's slice, because the fused
/// optimizers round differently when a tensor is cut elsewhere.
class Bucket {
 public:
  /// Starts the collective that sums a bucket.
  using Post = std::function<PendingWork(Collective)>;

  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  virtual ~Bucket() = default;

  const std::vector<ParameterState*>& parameters() const { return parameters_; }
  /// Its name in errors and traces. The ranks must agree on it.
  const std::string& label() const { return label_; }
  /// Where the slice begins that this rank's optimizer works on.
  int64_t own_begin() const { return own_begin_; }

  /// This rank's gradients for the whole bucket. A bucket that absorbs them has this buffer only
  /// from the first gradient until it is sent.
  const at::Tensor& gradients() const { return gradients_; }

  /// Starts to sum `gradients()` over the ranks. fp32 travels as `compression`, if that is set.
  void send(const Post& post, std::optional<at::ScalarType> compression);
  void wait();
  const std::optional<PendingWork>& in_flight() const { return in_flight_; }

  /// After `wait`: this rank's part of a parameter's summed gradient.
  virtual at::Tensor own_gradient(const ParameterState& parameter) const;
  /// After `wait`: turns the sums back into gradients of this rank, which add up to the same again.
  virtual void take_back() {}

  /// Whether the bucket takes each gradient out of `.grad` as it arrives, and adds up what is sent.
  /// The four methods below are for such a bucket.
  virtual bool absorbs() const { return false; }
  virtual void absorb(const ParameterState& /*parameter*/, const at::Tensor& /*gradient*/) {}
  virtual bool holds_gradients() const { return false; }
  virtual void drop_gradient(const ParameterState& /*parameter*/) {}
  virtual void drop_gradients() {}

  /// What this rank holds of a parameter between steps.
  virtual TensorShard resting_weights(ParameterState& parameter);

 protected:
  /// Gives the parameters their offsets, and cuts the bucket into `slices` equal parts.
  Bucket(Communicator& communicator, std::vector<ParameterState*> parameters, int slices);

  /// The collective that sums this kind of bucket. By default it is a reduce-scatter.
  virtual Collective collective_for(const at::Tensor& input) const;
  /// Takes this rank's slice of the sum.
  virtual void receive(const at::Tensor& sum);
  at::Tensor own_slice(const at::Tensor& whole_buffer) const;

  Communicator& communicator_;
  std::vector<ParameterState*> parameters_;
  at::ScalarType dtype_;
  int64_t elements_ = 0;
  at::Tensor gradients_;

 private:
  std::string label_;
  int64_t own_begin_ = 0;
  int64_t own_elements_ = 0;
  std::optional<PendingWork> in_flight_;
};

/// Cuts parameters into buckets, in an order and at sizes that depend on the arguments alone. The
/// first buckets are small: they leave last, when no computation is left to overlap with them.
std::vector<std::vector<ParameterState*>> plan_buckets(
    const std::vector<ParameterState*>& parameters, int64_t bucket_bytes);

}  // namespace lockstep::detail
