#pragma once

#include <lockstep/core/backward/non_finite.h>

namespace lockstep::detail {

/// What the sum of the gradients is divided by: the ranks after `loss.backward()`, and the count
/// after `ddp.backward` and `backward_mean`.
enum class Divisor : uint8_t { ranks, count };

/// What backwards have added up, besides their gradients.
struct Totals {
  /// For `loss.backward()` a rank adds its weight here, and the reduction counts the ranks.
  double count = 0;
  /// The weighted loss, as a double on the device. It is defined only for `backward_mean`.
  at::Tensor loss_sum = {};
  /// After a reduction: the lowest rank that had something to add.
  int first_rank = 0;
  /// After a reduction: whether this rank had nothing to add.
  bool is_idle = false;

  Totals& operator+=(const Totals& other);
  /// The count, or 1 if there is nothing to divide.
  double divisor() const { return count > 0 ? count : 1; }
};

/// The result of a reduction, which is all that an optimizer needs of backward.
struct Reduction {
  /// By the index of the parameter: this rank's flattened shard of its gradient. It is undefined if
  /// no rank used the parameter, or if the optimizer did not ask for it.
  std::vector<at::Tensor> gradients;
  /// What the gradients still have to be divided by.
  double divisor = 1;
  /// A float on the device, the same on all ranks. It is 1 if the step has to be skipped.
  at::Tensor found_inf;
};

/// Sums one model's gradients over the ranks, bucket by bucket.
///
/// An *accumulation* is any number of local backwards and then a synchronised one. The
/// `BackwardCoordinator` says when each backward begins and ends, since one backward can run
/// through several models.
class Reducer {
 public:
  /// Collective.
  explicit Reducer(std::shared_ptr<Replica> replica);

  Replica& replica() const { return *replica_; }
  NonFiniteCheck& non_finite() const { return *non_finite_; }
  /// Collective. Gives a bucket to each of these parameters, which have none yet.
  void add_buckets(const std::vector<Parameter*>& parameters);

  Scope no_sync();
  bool syncs() const { return no_sync_depth_ == 0; }
  /// The divisor of the accumulation that is open, if one is, and this rank's totals in it.
  std::optional<Divisor> open_accumulation() const { return divisor_; }
  const Totals& totals() const { return totals_; }
  bool in_backward() const { return in_backward_; }
  /// Whether its synchronised backward has thrown, and no other has been started since.
  bool interrupted() const { return interrupted_; }
  /// Catches up with the user's edits. A `zero_grad` ends the accumulation, with its count.
  void notice_edits();

  // One backward: `begin`, then any of the next four, then `pause`, `finish` or `abandon`.

  /// `added` goes into the accumulation's totals unless the backward throws.
  void begin(Divisor divisor, Totals added = {});
  void after_accumulate(Parameter& parameter);
  /// How many buckets, in the agreed order, have all their gradients.
  size_t ready() const;
  /// Sends the first `count` buckets of that order, as far as they have not left yet.
  void send_first(size_t count);
  /// Sends a bucket whose turn the layout decides.
  void send(Bucket& bucket) { bucket.send(post_); }

  /// Ends a local backward.
  void pause();
  /// Collective. Ends the accumulation. It divides by `given` in place of the model's own totals,
  /// if another model of this backward has the count.
  Totals finish(Site site, const std::optional<Totals>& given);
  /// Ends a backward that threw. The accumulation stays open, with all that it has got so far.
  void abandon();

  /// What an optimizer of these parameters steps on. Throws if the accumulation is still open.
  Reduction reduction(const std::vector<Parameter*>& parameters) const;
  /// The optimizer has taken, or skipped, that step.
  void after_step();
  /// Ends the accumulation, and zeroes the gradients that `.grad` does not show. `of_frontend`
  /// zeroes the others.
  void zero_grad(bool set_to_none, const std::function<void()>& of_frontend);

 private:
  struct Summary;

  auto gradients() const {
    return replica_->parameters |
           std::views::transform([](Parameter& each) -> Gradient& { return *each.gradient; });
  }
  Summary exchange_summaries(Site site);
  void sum_late_gradients(const Summary& summary);
  std::exception_ptr run_hooks(const Summary& summary);
  void reconcile_buffers(const Summary& summary, const Totals& totals);
  void drop_gradients();
  void close_accumulation();

  std::shared_ptr<Replica> replica_;
  std::shared_ptr<NonFiniteCheck> non_finite_;
  Bucket::Post post_;

  /// The buckets that leave when they are full, in the order in which they were made.
  std::vector<Bucket*> buckets_;
  /// The order in which they leave, as indices, and how many have left in this backward.
  std::vector<uint32_t> order_;
  size_t sent_ = 0;
  /// The order in which this backward has filled them, from which rank 0 sets the next.
  std::vector<const Bucket*> filled_;
  /// By the index of the parameter: whether its bucket still waits for its gradient.
  std::vector<bool> awaited_;

  int no_sync_depth_ = 0;
  std::optional<Divisor> divisor_;
  Totals totals_;
  Totals added_by_backward_;
  bool in_backward_ = false;
  bool interrupted_ = false;
  double left_to_divide_ = 1;
  /// If sharded gradients of earlier reductions are being added to: the worst of their verdicts.
  at::Tensor earlier_found_inf_;
};

}  // namespace lockstep::detail
