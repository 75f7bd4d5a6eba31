#pragma once

#include <lockstep/core/reducer.h>

namespace lockstep::detail {

/// Follows each backward through all the models of one group, so that the ranks send their buckets
/// in one order however their graphs differ. One model *leads*: its buckets leave while backward
/// runs. Those of any other that it reached follow at the end.
class Passes : public std::enable_shared_from_this<Passes> {
 public:
  explicit Passes(ProcessGroup group);
  static std::shared_ptr<Passes> of(const ProcessGroup& group);

  /// Collective. The model takes part for as long as the result lives.
  Scope attach(const std::shared_ptr<Reducer>& reducer);

  int64_t exact_backward(Reducer& leader, const at::Tensor& loss_sum, int64_t count, Site site);

  /// From inside backward: it has reached this model, if not yet one of its parameters.
  void reach(Reducer& reducer, const Slot* first = nullptr);

  /// From inside backward, after `reach`. Autograd runs each node on the stream of its forward, so
  /// a model with side streams delivers one bucket's gradients on several. While the result lives,
  /// the current stream is the one that this backward fills and sends all its buckets on.
  [[nodiscard]] Scope on_bucket_stream();

  /// From forward: backward is going to make collective calls of its own. A bucket could be ready
  /// before such a call on one rank and after it on another, so they now leave only in
  /// `all_reduce`.
  void expect_collectives() { holding_ = true; }

  /// A loss scaler is at work, so gradients are going to overflow now and then.
  void expect_overflows() { scaled_ = true; }

  /// From inside backward. Collective. Afterwards it sends the buckets that all ranks have ready.
  void all_reduce(const at::Tensor& tensor, std::string_view label);

 private:
  struct Pass {
    Form form = Form::mean;
    Site site = {};
    /// Null until a model that synchronises has been reached.
    Reducer* leader = nullptr;
    /// The model whose ddp.backward this is.
    Reducer* caller = nullptr;
    std::vector<Reducer*> reached = {};
    /// Expires if backward throws.
    std::weak_ptr<void> alive = {};
    bool made_collectives = false;
    std::optional<c10::Stream> bucket_stream = {};
  };

  void on_gradient(Slot& slot);
  void on_foreign_leaf(const at::Tensor& leaf);
  void check_foreign_leaf(const at::Tensor& leaf, bool beside_ours);
  void recover();
  Reducer* agree_on_leader(Reducer& proposed);
  int64_t close();

  ProcessGroup group_;
  std::optional<Pass> pass_;
  bool holding_ = false;
  bool scaled_ = false;
  /// Models that an earlier, local ddp.backward reached, with the model that it was called on.
  std::map<Reducer*, Reducer*> followers_;

  // Other threads' backwards see these too.
  std::mutex mutex_;
  std::vector<Reducer*> reducers_;
  std::atomic<int> our_backward_ = -1;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> strangers_;
  bool warned_of_stranger_ = false;
  Scope observer_;
};

}  // namespace lockstep::detail
