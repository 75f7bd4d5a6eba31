#pragma once

#include <lockstep/core/bucket.h>
#include <lockstep/core/health.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

class BlockSharding;

/// `loss.backward()`, or `ddp.backward(loss_sum, count)`.
enum class Form { mean, exact };

/// What a reduction came to.
struct Totals {
  int64_t count = 0;
  /// The lowest rank that had something to add.
  int first_rank = 0;
};

/// Takes one model's gradients from its hooks to its buckets, and through the ranks.
///
/// An *accumulation* is any number of local backwards and then a synchronised one. `Passes` says
/// when each backward begins and ends, since one backward can run through several models.
class Reducer {
 public:
  /// Collective.
  Reducer(ProcessGroup group, torch::nn::Module& model, DataParallelOptions options, Site site);
  ~Reducer();

  const ProcessGroup& group() const { return group_; }
  Sharding sharding() const { return options_.sharding; }
  Replica& replica() { return replica_; }
  Health& health() { return health_; }
  std::deque<Slot>& slots() { return slots_; }
  /// Installs the hooks, which last as long as the result.
  Scope hook(const std::function<void(Slot&)>& on_gradient);

  /// Collective. For slots that have none yet.
  void add_buckets(const std::vector<Slot*>& slots);

  Scope no_sync();
  bool syncs() const { return no_sync_depth_ == 0; }
  /// The form of the accumulation that is open, if one is.
  std::optional<Form> accumulating() const { return form_; }
  /// This rank's count in that accumulation.
  int64_t count() const { return count_; }

  /// Before an exact backward, even one that may not reach this model, and after it.
  void set_aside();
  void put_back();

  /// A backward has reached this model. In the mean form, `first` has its gradient already.
  void begin(Form form, int64_t count, const Slot* first);
  void deposit(Slot& slot);
  /// How many buckets, in the agreed order, have all their gradients.
  size_t ready() const;
  void send_first(size_t buckets);
  /// Sends a bucket whose turn a block decides.
  void send(Bucket& bucket);
  /// Ends a local backward.
  void pause();
  /// Collective. Ends the accumulation. A model that did not lead the backward divides by the
  /// totals of the one that did.
  Totals finish(Site site, const std::optional<Totals>& leaders);

  /// What the reduced gradients still have to be divided by. Sharded ones are seen by nobody but
  /// the optimizer, whose step divides for free.
  int64_t undivided_by() const { return undivided_by_; }

  /// Forgets every gradient that `.grad` does not show, and the open accumulation.
  void discard();
  /// Frees any block that was gathered ahead of its use, since the slices are about to change.
  void release_blocks();
  /// Collective. After an optimizer step on the slices, makes the weights whole again.
  void share_weights();

 private:
  struct Closing;

  void check_unchanged(const Slot& slot) const;
  void notice_zero_grad(const Slot* except);
  void fill(Bucket& bucket);
  Closing exchange_closing(Site site);
  void reduce_late(const Closing& closing);
  void publish(const Closing& closing, int64_t divisor);

  ProcessGroup group_;
  Communicator& communicator_;
  DataParallelOptions options_;
  Site site_;
  Replica replica_;
  Health health_;
  std::deque<Slot> slots_;
  std::deque<Bucket> buckets_;
  std::unique_ptr<BlockSharding> blocks_;

  /// The order in which the buckets leave, as indices, and how many have left in this backward.
  std::vector<uint32_t> order_;
  size_t sent_ = 0;
  /// The order in which they were filled, from which rank 0 sets the next.
  std::vector<const Bucket*> filled_;

  int no_sync_depth_ = 0;
  std::optional<Form> form_;
  int64_t count_ = 0;
  int64_t undivided_by_ = 1;
  int64_t reductions_ = 0;
};

}  // namespace lockstep::detail
