// `Sharding::none`. Gradients are all-reduced, and every rank takes the whole optimizer step on the
// parameters' own memory.
#include <fmt/format.h>

#include <lockstep/core/params/replica.h>

namespace lockstep::detail {
namespace {

/// The sum goes back to `.grad`, where it behaves as in one process.
class ReplicatedGradient final : public Gradient {
 public:
  using Gradient::Gradient;

  // An earlier gradient must not be summed or divided again, nor go through the hooks again.
  bool begin(const Start& start) override {
    if (start.is_first) look_for_earlier_nan(start.follows_nan);
    if (!is_pending() && grad().defined()) {
      set_aside_ = std::exchange(grad(), {});
      apply(Event::clear);
    }
    return false;
  }

  void pause() override {
    if (!is_pending()) put_back();
    Gradient::pause();
  }

  void publish(bool used, double /*divisor*/) override {
    show();
    if (!used) {
      if (is_pending()) grad().reset();
      if (is_pending()) apply(Event::clear);
      hidden_values_.reset();
      return put_back();
    }
    grad() = collect_from_bucket();
    if (const at::Tensor earlier = std::exchange(set_aside_, {}); earlier.defined())
      grad() = earlier.layout() == at::kStrided ? earlier.add_(grad()) : grad().add_(earlier);
    watch_for_edits();
    apply(Event::reduce);
  }

  ReducedGradient reduced() const override {
    if (!grad().defined()) return {};
    return {grad(), parameter_.flattened(grad()), state() != GradientState::zero, was_edited(),
            has_earlier_nan_};
  }

  void detach() override {
    Gradient::detach();
    if (!grad().defined()) grad() = set_aside_;
    set_aside_.reset();
  }

 private:
  std::string why_hidden() const override {
    return fmt::format(
        "the gradient of \"{}\" is being reduced over the ranks. Use .grad after backward has "
        "returned.",
        parameter_.name);
  }

  void notice_assignment() override {
    if (!grad().defined()) apply(Event::clear);
    if (grad().defined() && state() == GradientState::none) apply(Event::reduce);
  }

  void forget_values() override { set_aside_.reset(); }

  void put_back() {
    if (!set_aside_.defined()) return;
    grad() = std::exchange(set_aside_, {});
    apply(Event::reduce);
  }

  // Reading the values makes the host wait, so they are read only if they may have changed.
  void look_for_earlier_nan(bool follows_nan) {
    if (!grad().defined()) {
      has_earlier_nan_ = false;
    } else if (follows_nan || (has_earlier_nan_ && was_edited())) {
      has_earlier_nan_ = !grad().detach().to_dense().isfinite().all().item<bool>();
      watch_for_edits();
    }
  }

  /// The reduced gradient of an earlier accumulation, while this one is open.
  at::Tensor set_aside_;
  bool has_earlier_nan_ = false;
};

class ReplicatedBucket final : public Bucket {
 public:
  explicit ReplicatedBucket(std::vector<Parameter*> parameters)
      : Bucket(std::move(parameters), /*slices=*/1) {
    gradients_ = communicator_.allocate(elements_, dtype_);
  }

  void take_back() override { gradients_.div_(communicator_.size()); }

 private:
  Collective collective_for(const at::Tensor& input) const override {
    return {Collective::Kind::all_reduce, input, input};
  }
};

class Replicated final : public Layout {
 public:
  explicit Replicated(Replica& replica) : Layout(replica) {
    for (Parameter& each : replica.parameters)
      each.gradient = std::make_unique<ReplicatedGradient>(each);
  }

  double divide(double divisor) override {
    std::vector<at::Tensor> sums;
    for (const auto& bucket : buckets_) sums.push_back(bucket->gradients());
    if (divisor != 1 && !sums.empty()) at::_foreach_div_(sums, divisor);
    return 1;
  }

  // Each rank has the whole gradient, but ranks with other thread counts round its norm
  // differently.
  Reduce combine_squares() const override { return Reduce::max; }

  at::Tensor own_weights(Parameter& parameter) override {
    return parameter.flattened(parameter.tensor);
  }

  // If the parameter's elements are in another order than on attaching, the step worked on a copy.
  void store(Parameter& parameter, const at::Tensor& own_weights) override {
    if (same_storage(own_weights, parameter.tensor)) return;
    parameter.tensor.variable_data().copy_(parameter.shaped(own_weights));
  }

  TensorShard shard_of_state(const Parameter& parameter, const at::Tensor& values) const override {
    if (at::isComplexType(parameter.dtype)) return {parameter.shaped(values)};
    return {values.as_strided(parameter.sizes, parameter.strides)};
  }

 private:
  std::unique_ptr<Bucket> make_bucket(std::vector<Parameter*> parameters) override {
    return std::make_unique<ReplicatedBucket>(std::move(parameters));
  }
};

}  // namespace

std::shared_ptr<Layout> make_replicated_layout(Replica& replica) {
  return std::make_shared<Replicated>(replica);
}

}  // namespace lockstep::detail
