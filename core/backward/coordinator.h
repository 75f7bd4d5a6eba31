#pragma once

#include <lockstep/core/backward/autograd.h>
#include <lockstep/core/diagnose/foreign_leaves.h>
#include <lockstep/core/replica.h>

namespace lockstep::detail {

/// Follows each backward through all the models of one group, so that the ranks send their buckets
/// in one order however their graphs differ. One model *leads*: its buckets leave while backward
/// runs. Those of any other model that backward has reached follow at the end.
class BackwardCoordinator final : public AutogradListener,
                                  public BackwardDriver,
                                  public std::enable_shared_from_this<BackwardCoordinator> {
 public:
  explicit BackwardCoordinator(ProcessGroup group);
  static std::shared_ptr<BackwardCoordinator> of(const ProcessGroup& group);

  /// Collective. The model takes part for as long as the result lives.
  Scope attach(const std::shared_ptr<Replica>& replica);

  /// `ddp.backward`. Returns all ranks' terms, or under `no_sync` this rank's so far.
  Terms exact_backward(Replica& leader, const at::Tensor& loss_sum, Terms terms, bool retain_graph,
                       Site site);
  /// Before the model's gradients are zeroed: cleans up after a backward that threw.
  void recover();
  /// Before they are used. Collective if a synchronised backward has thrown, since it then reduces
  /// what was accumulated until then.
  void settle(Replica& replica);

  /// From inside backward. Collective. Afterwards it sends the buckets that all ranks have ready.
  void all_reduce(const at::Tensor& tensor, std::string_view label);
  /// A loss scaler is at work, so gradients are going to overflow now and then.
  void expect_overflows() { expects_overflows_ = true; }

  PortWarnings& warnings() { return warnings_; }

  /// A bucket could be ready before such a call on one rank and after it on another. So meanwhile,
  /// buckets leave only in `all_reduce` and at the end of backward.
  Scope expect_collectives() override;
  void reach(Replica& replica) override;
  Scope on_bucket_stream() override;

 private:
  /// One backward.
  struct Pass {
    Form form = Form::mean;
    Site site = {};
    /// Null until a model that synchronises has been reached.
    Replica* leader = nullptr;
    /// The model whose `ddp.backward` this is.
    Replica* caller = nullptr;
    /// Expires if backward throws.
    std::weak_ptr<void> alive = {};
    /// Autograd runs each node on the stream of its forward, so the gradients of one bucket may
    /// come on several. They are all handled on the stream that the first one came on.
    std::optional<c10::Stream> bucket_stream = {};
  };

  void before_accumulate(ParameterState& parameter) override;
  void after_accumulate(ParameterState& parameter) override;
  void on_foreign_leaf(const at::Tensor& leaf) override;
  void on_grad_call(const std::vector<ParameterState*>& parameters) override;
  void on_failure(const std::vector<ParameterState*>& parameters) override;

  void detach(Replica& replica);
  Replica* agree_on_leader(Replica& proposed);
  std::vector<Replica*> agree_on_models(const Call& call, const std::vector<Replica*>& wanted);
  Terms close();
  Terms end_pass(const Pass& pass);
  void abandon(std::vector<Replica*> in_graph);

  ProcessGroup group_;
  PortWarnings warnings_{group_};
  std::optional<Pass> pass_;
  /// The error that is on its way came from the end of backward, where it has been dealt with.
  bool failed_in_close_ = false;
  std::weak_ptr<void> expects_collectives_;
  bool expects_overflows_ = false;
  /// Models that an earlier, local `ddp.backward` reached, with the model that it was called on.
  std::map<Replica*, Replica*> followers_;

  // Other threads' backwards see these too.
  std::mutex mutex_;
  std::vector<Replica*> replicas_;
  std::atomic<int> our_backward_ = -1;
  ForeignLeaves foreign_leaves_;
  Scope backward_hook_;
};

}  // namespace lockstep::detail
