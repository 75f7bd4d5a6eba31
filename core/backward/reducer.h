#pragma once

#include <deque>

#include <lockstep/core/backward/gradient.h>
#include <lockstep/core/backward/reduction.h>
#include <lockstep/core/backward/weight_casts.h>
#include <lockstep/core/diagnose/non_finite.h>
#include <lockstep/core/diagnose/port_warnings.h>
#include <lockstep/core/params/layout.h>

namespace lockstep::detail {

/// `loss.backward()`, or `ddp.backward(loss_sum, count)`.
enum class Form : uint8_t { mean, exact };

/// What a backward adds to an accumulation, besides its gradients.
struct Terms {
  double count = 0;
  /// The weighted loss, as a double on the device. It is defined only for `backward_mean`.
  at::Tensor loss_sum = {};

  Terms& operator+=(const Terms& other);
  /// The count, or 1 if there is nothing to divide.
  double divisor() const { return count > 0 ? count : 1; }
};

/// What the ranks added to one reduction.
struct Totals : Terms {
  /// The lowest rank that had something to add.
  int first_rank = 0;
};

/// Sums one model's gradients over the ranks, bucket by bucket.
///
/// An *accumulation* is any number of local backwards and then a synchronised one. The
/// `BackwardCoordinator` says when each backward begins and ends, since one backward can run
/// through several models.
class Reducer {
 public:
  Reducer(Replica& replica, Layout& layout, NonFiniteCheck& non_finite);

  /// Collective. Gives a bucket to each of these parameters, which have none yet.
  void add_buckets(const std::vector<ParameterState*>& parameters);
  Gradient& gradient(const ParameterState& parameter) { return gradients_[parameter.index]; }

  WeightCasts& weight_casts() { return weight_casts_; }

  Scope no_sync();
  bool syncs() const { return no_sync_depth_ == 0; }
  /// The form of the accumulation that is open, if one is.
  std::optional<Form> open_form() const { return form_; }
  /// This rank's terms in that accumulation.
  const Terms& terms() const { return terms_; }
  bool in_backward() const { return in_backward_; }
  /// Whether its synchronised backward has thrown, and no other has been started since.
  bool interrupted() const { return interrupted_; }
  /// Catches up with the user's edits. A `zero_grad` ends the accumulation, with its count.
  void notice_edits();

  // One backward: `begin`, then any of the next four, then `pause`, `finish` or `abandon`.

  /// `terms` are added to the accumulation's unless the backward throws.
  void begin(Form form, Terms terms = {});
  void after_accumulate(ParameterState& parameter);
  /// The gradient's place in its bucket, for an operator to compute into, if that is free.
  at::Tensor lend(const ParameterState& parameter);
  /// Sends the first `count` buckets of the agreed order, as far as they have not left yet.
  void send_first(size_t count);
  /// Sends a bucket whose turn the layout decides.
  void send(Bucket& bucket);
  /// How many buckets, in the agreed order, have all their gradients.
  size_t ready() const;

  /// Ends a local backward.
  void pause();
  /// Collective. Ends the accumulation. A model that did not lead the backward divides by the
  /// totals of the one that did. `notes` starts with this rank's note, and ends with every rank's.
  Totals finish(Site site, const std::optional<Totals>& leaders, std::vector<std::string>& notes);
  /// Ends a backward that threw. The accumulation stays open, with all that it has got so far.
  void abandon();
  /// Collective, after `abandon`. Makes `.grad` the same on all ranks, as if the accumulation had
  /// been finished, so that any optimizer can step. The accumulation still stays open.
  Totals equalize(const std::optional<Totals>& leaders);
  /// If the weights have changed since `equalize`, the next backward is no retry. This then ends
  /// the accumulation.
  void notice_stock_step();

  /// What an optimizer of these parameters steps on.
  Reduction reduction(const std::vector<ParameterState*>& parameters);
  /// It has taken, or skipped, that step.
  void after_step(const std::vector<ParameterState*>& parameters);
  /// Ends the accumulation, and zeroes the gradients that `.grad` does not show.
  void zero_grad(bool set_to_none);
  void detach();

 private:
  /// A bucket that leaves when its turn in `order_` comes.
  struct Queued {
    Bucket* bucket;
    /// The gradients that this backward still has to deliver.
    int64_t awaited = 0;
    bool sent = false;
  };
  struct Summary;

  Queued* queued(const ParameterState& parameter);
  PendingWork post(const Collective& collective, std::string_view label);
  Summary sum_over_ranks(Site site, std::vector<std::string>& notes);
  Summary exchange_summaries(Site site, std::vector<std::string>& notes);
  void sum_late_gradients(const Summary& summary);
  void move_into_buckets(const std::vector<ParameterState*>& parameters);
  void take_back_buckets();
  void close_accumulation();

  Replica& replica_;
  Layout& layout_;
  NonFiniteCheck& non_finite_;
  SameBatchCheck same_batch_;
  std::deque<Gradient> gradients_;

  std::vector<Queued> queue_;
  /// By the index of the parameter: its bucket's place in `queue_`, and whether it is still
  /// awaited.
  std::vector<std::optional<uint32_t>> places_;
  std::vector<bool> awaited_;
  /// The order in which the buckets leave, and how many have left in this backward.
  std::vector<uint32_t> order_;
  size_t sent_ = 0;
  /// The order in which they were filled, from which rank 0 sets the next.
  std::vector<uint32_t> filled_;

  int no_sync_depth_ = 0;
  std::optional<Form> form_;
  Terms terms_;
  Terms terms_of_backward_;
  bool in_backward_ = false;
  bool interrupted_ = false;
  /// The checksums of the weights at the latest `equalize`.
  std::optional<std::vector<uint64_t>> equalized_at_;
  /// Gradients that only the optimizer sees are left undivided, since its step divides for free.
  double undivided_by_ = 1;
  WeightCasts weight_casts_;
};

}  // namespace lockstep::detail
