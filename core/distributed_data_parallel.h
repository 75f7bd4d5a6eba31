#pragma once

#include <memory>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

namespace detail {
class Reducer;
struct Replica;
}  // namespace detail

/// What each rank holds only 1/N of. Anything but `none` needs lockstep's AdamW or SGD, and makes
/// `.grad` throw between a synchronised backward and `zero_grad`.
enum class Sharding {
  none,       ///< Gradients are all-reduced, and every rank takes the whole optimizer step.
  optimizer,  ///< Reduce-scatter, a step on this rank's slice, all-gather.
  full,       ///< The parameters of each nn::Block too, which is gathered only while it runs.
};

/// What an output of `DataParallel` is that has no dimensions, such as a loss from the model.
enum class Scalars {
  same,  ///< It does not depend on the rows. The ranks check that.
  mean,  ///< It is a mean over the rows.
  sum,   ///< It is a sum over the rows.
};

struct DataParallelOptions {
  Sharding sharding = Sharding::none;
  /// The size at which a bucket is full. Those that leave last are smaller.
  int64_t bucket_bytes = int64_t{25} << 20;
  /// The dtype in which fp32 gradients travel. kBFloat16 halves the traffic, and rounds them.
  std::optional<at::ScalarType> compression;
  /// Every so many synchronised backwards, the ranks compare checksums of their parameters.
  int64_t check_replicas_every = 500;
  /// Values for a model that was built without storage. It is filled on this rank's device, one
  /// tensor at a time, so that with full sharding no rank ever holds all of it.
  nn::Weights weights = {};
  /// By default the ranks must change their buffers alike, and the job stops if they do not. With
  /// true, one rank's buffers overwrite the others' after each synchronised backward. With false
  /// each rank keeps its own, which may differ in shape, and a checkpoint saves them all.
  std::optional<bool> broadcast_buffers = {};
  /// Whether BatchNorm takes its statistics over all ranks' rows, as `synchronize_batch_norm` has
  /// it.
  bool sync_batch_norm = true;
  /// For `DataParallel`: the dimension of the inputs and of the outputs that counts the rows.
  int64_t dim = 0;
  /// For `DataParallel`.
  Scalars scalars = Scalars::same;
};

/// While this lives, backward reduces the model's gradients over the ranks, bucket by bucket as
/// they appear. Each rank computes a loss on its own share of the batch. It does not wrap
/// `forward`: the model is used as before, and must outlive it.
///
/// `loss.backward()` is collective, and takes the loss for a mean over this rank's rows. It weighs
/// the ranks by their rows in the batch that lockstep's loader has handed out, or else equally.
/// `backward_mean` is exact for any mean and any shares.
class LOCKSTEP_API DistributedDataParallel {
 public:
  /// Collective. Checks that the ranks hold the same model, each on its own device, and gives them
  /// all rank 0's parameters and buffers.
  DistributedDataParallel(const ProcessGroup& group, const ModelView& model,
                          const DataParallelOptions& options = {}, Site = Site::current());
  DistributedDataParallel(DistributedDataParallel&&) noexcept = default;
  DistributedDataParallel& operator=(DistributedDataParallel&&) noexcept = default;

  /// The gradient of Σ weight · loss / Σ weight, over all ranks and over the micro-batches that
  /// went before under `no_sync`. `loss` is a mean, and `weight` is what that mean divided by: the
  /// number of rows, of targets that are not ignored, or the sum of their class weights. Where the
  /// weight is 0, the loss may be NaN or undefined. Collective, unless under `no_sync`.
  ///
  /// Returns that quotient on this rank's device, without a graph and without waiting for the
  /// device. It is the same on all ranks, or under `no_sync` covers this rank alone.
  at::Tensor backward_mean(const at::Tensor& loss, double weight, bool retain_graph = false,
                           Site = Site::current());
  /// Reading a weight from a GPU makes the host wait for it.
  at::Tensor backward_mean(const at::Tensor& loss, const at::Tensor& weight,
                           bool retain_graph = false, Site = Site::current());

  /// The same for a loss that is a sum: the gradient of Σ loss_sum / Σ count. A rank with nothing
  /// to add passes ({}, 0). Returns Σ count, or under `no_sync` this rank's count so far.
  double backward(const at::Tensor& loss_sum, double count, Site = Site::current());
  double backward(const at::Tensor& loss_sum, const at::Tensor& count, Site = Site::current());

  /// While the result lives, backward only accumulates on this rank.
  [[nodiscard]] Scope no_sync();

  /// Collective. Throws, naming the parameter and the rank, unless all hold the same weights.
  void check_replicas() const;

  /// For lockstep's own use.
  const std::shared_ptr<detail::Replica>& replica() const { return replica_; }
  const std::shared_ptr<detail::Reducer>& reducer() const { return reducer_; }

 protected:
  DistributedDataParallel(const ProcessGroup& group, const ModelView& model,
                          const DataParallelOptions& options, bool sees_whole_batch, Site site);

 private:
  std::shared_ptr<detail::Replica> replica_;
  std::shared_ptr<detail::Reducer> reducer_;
  Scope attachment_;
  Scope synced_norms_;
};

}  // namespace lockstep
