#pragma once

#include <lockstep/core/autograd/region.h>
#include <lockstep/core/backward/foreign_leaves.h>
#include <lockstep/core/backward/reducer.h>
#include <lockstep/core/backward/shares.h>

namespace lockstep::detail {

/// Follows each backward through all the models of one group, so that the ranks send their buckets
/// in one order however their graphs differ. The buckets of the *primary* model leave while
/// backward runs. Those of any other model that backward has reached follow at the end.
class BackwardCoordinator final : public AutogradListener,
                                  public BackwardDriver,
                                  public std::enable_shared_from_this<BackwardCoordinator> {
 public:
  explicit BackwardCoordinator(ProcessGroup group);
  /// The group's one coordinator, which lives as long as somebody holds it.
  static std::shared_ptr<BackwardCoordinator> of(const ProcessGroup& group);

  /// Collective. The model takes part for as long as the result lives.
  Scope attach(const std::shared_ptr<Reducer>& reducer);

  const ProcessGroup& group() const { return group_; }
  /// Whether no attached model has turned `sync_batch_norm` off, and there is one.
  bool syncs_batch_norm();

  /// `ddp.backward`, on `weight` times the loss. Returns all ranks' totals, or under `no_sync` this
  /// rank's so far.
  Totals backward(Reducer& caller, const at::Tensor& loss, double weight, Totals added,
                  bool retain_graph, Site site);
  /// A collective that may be inside backward. Afterwards it sends the buckets that all ranks have
  /// ready.
  void run(const Collective& collective, std::string_view label);
  void all_reduce(const at::Tensor& tensor, std::string_view label) {
    run({Collective::Kind::all_reduce, tensor, tensor}, label);
  }
  /// From inside backward: the factor that brings this rank's gradients to the scale of the other
  /// ranks', for a sum over them. `is_in_loss` says that every rank has that term of the loss
  /// whole.
  double to_common_scale(bool is_in_loss) const;
  /// Such a sum, in place and at this rank's own scale.
  void sum_gradients(const at::Tensor& tensor, std::string_view label);

  /// Cleans up after a backward that threw, if that has not been done yet.
  void notice_failure();
  /// Comes before the model's gradients are used. It is collective if a synchronised backward has
  /// thrown, since it then reduces what was accumulated until then.
  void finish_interrupted(Reducer& reducer);

  /// If backward has collectives of its own, a bucket could be full before one of them on this
  /// rank, and after it on another. So while the result lives, buckets leave only in `run`
  /// and at the end of backward.
  Scope expect_collectives() override;
  void reach(Replica& replica) override;
  Scope on_bucket_stream() override;
  void send(Replica& replica, Bucket& bucket) override { reducer_of(replica).send(bucket); }

  /// Whether a loss scaler is at work, so that gradients are going to overflow now and then.
  bool expects_overflows = false;
  Shares shares;

 private:
  /// One backward.
  struct Pass {
    Divisor divisor = Divisor::ranks;
    Site site = {};
    /// The model whose buckets leave during backward. It is null until one has been reached.
    Reducer* primary = nullptr;
    /// The model whose `ddp.backward` this is, if it is one.
    Reducer* caller = nullptr;
    /// What its loss is multiplied by.
    double weight = 1;
    /// For `loss.backward()`: the callback that ends the pass. If it has expired, backward has
    /// thrown.
    std::weak_ptr<void> callback = {};
    /// Autograd runs each node on the stream of its forward, so the gradients of one bucket may
    /// come on several. They are all handled on the stream that the first one came on.
    std::optional<c10::Stream> bucket_stream = {};
  };

  struct Factors {
    double of_loss;
    double of_parameters;
  };
  /// The sum of the ranks' counts, which is there once the ticket has been waited for.
  struct Announcement {
    TaskQueue::Ticket ticket;
    std::shared_ptr<double> total;
  };

  // These are in weighing.cpp.
  void run_backward(const Graph& graph, const std::function<void(double)>& run) override;
  std::vector<at::Tensor> run_grad(const Graph& graph, const std::vector<Wanted>& wanted,
                                   const std::function<std::vector<at::Tensor>()>& run) override;
  void check_graph(const Graph& graph, const std::vector<Reducer*>& reached);
  Factors choose_factors(const Graph& graph, const std::vector<Reducer*>& reached);
  bool takes_shares() const;
  void announce_count(double count, Site site);
  double announced_total();

  void before_accumulate(Parameter& parameter) override;
  void after_accumulate(Parameter& parameter) override;
  /// A backward has thrown, and these are the models in its graph.
  void on_failure(const std::vector<Reducer*>& in_graph);

  Reducer& reducer_of(const Replica& replica) const;
  /// The models that any of these parameters belong to.
  std::vector<Reducer*> reducers_of(const std::vector<Hooked>& parameters) const;
  void detach(Reducer& reducer) noexcept;
  Reducer* agree_on_primary(Reducer& proposed);
  std::vector<Reducer*> agree_on_others(const Reducer& primary);
  Totals end_pass();

  ProcessGroup group_;
  std::optional<Pass> pass_;
  std::atomic<int64_t> expected_collectives_ = 0;
  /// For each model that an unfinished `ddp.backward` has reached: the model that it was called on.
  std::map<Reducer*, Reducer*> callers_;
  std::optional<Announcement> announcement_;
  /// The `Shares::weight` of the latest `loss.backward()`.
  std::optional<double> plain_weight_ = 1;
  /// Whether the backward that is running leaves that weight out, as `autograd::grad` does.
  bool is_unweighed_ = false;
  double factor_of_parameters_ = 1;
  ForeignLeaves foreign_leaves_;

  /// Other threads' forwards read the list.
  std::mutex mutex_;
  std::vector<Reducer*> reducers_;
  Scope backward_hook_;
};

}  // namespace lockstep::detail
