#pragma once

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/backward/reducer.h>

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

  /// `ddp.backward`. Returns all ranks' totals, or under `no_sync` this rank's so far.
  Totals backward(Reducer& caller, const at::Tensor& loss_sum, Totals added, bool retain_graph,
                  Site site);
  /// From inside backward. Collective. Afterwards it sends the buckets that all ranks have ready.
  void all_reduce(const at::Tensor& tensor, std::string_view label);

  /// Cleans up after a backward that threw, if that has not been done yet.
  void notice_failure();
  /// Comes before the model's gradients are used. It is collective if a synchronised backward has
  /// thrown, since it then reduces what was accumulated until then.
  void finish_interrupted(Reducer& reducer);

  /// If backward has collectives of its own, a bucket could be full before one of them on this
  /// rank, and after it on another. So while the result lives, buckets leave only in `all_reduce`
  /// and at the end of backward.
  Scope expect_collectives() override;
  void reach(Replica& replica) override;
  Scope on_bucket_stream() override;
  void send(Replica& replica, Bucket& bucket) override { reducer_of(replica).send(bucket); }

  /// Whether a loss scaler is at work, so that gradients are going to overflow now and then.
  bool expects_overflows = false;
  /// The loader and the differentiable collectives set these for `Observer::Backward`.
  int64_t batch_size = 0;
  std::string_view whole_batch_node;

 private:
  /// One backward.
  struct Pass {
    Divisor divisor = Divisor::ranks;
    Site site = {};
    /// The model whose buckets leave during backward. It is null until one has been reached.
    Reducer* primary = nullptr;
    /// The model whose `ddp.backward` this is, if it is one.
    Reducer* caller = nullptr;
    /// For `loss.backward()`: the callback that ends the pass. If it has expired, backward has
    /// thrown.
    std::weak_ptr<void> callback = {};
    /// Autograd runs each node on the stream of its forward, so the gradients of one bucket may
    /// come on several. They are all handled on the stream that the first one came on.
    std::optional<c10::Stream> bucket_stream = {};
  };

  void before_accumulate(Parameter& parameter) override;
  void after_accumulate(Parameter& parameter) override;
  void on_foreign_leaf(const at::Tensor& leaf) override;
  void on_grad_call(const std::vector<Parameter*>& parameters) override;
  void on_failure(const std::vector<Parameter*>& parameters) override;

  Reducer& reducer_of(const Replica& replica) const;
  /// The models that any of these parameters belong to.
  std::vector<Reducer*> reducers_of(const std::vector<Parameter*>& parameters) const;
  void detach(Reducer& reducer) noexcept;
  Reducer* agree_on_primary(Reducer& proposed);
  std::vector<Reducer*> agree_on_others(const Reducer& primary);
  Totals end_pass();

  ProcessGroup group_;
  std::optional<Pass> pass_;
  std::atomic<int64_t> expected_collectives_ = 0;
  /// For each model that an unfinished `ddp.backward` has reached: the model that it was called on.
  std::map<Reducer*, Reducer*> callers_;

  // Other threads' backwards see these too.
  std::mutex mutex_;
  std::vector<Reducer*> reducers_;
  std::atomic<int> latest_backward_ = -1;
  Scope backward_hook_;
};

}  // namespace lockstep::detail
