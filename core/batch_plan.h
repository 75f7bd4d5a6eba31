#pragma once

#include <deque>

#include <torch/data/dataloader_options.h>
#include <torch/data/samplers/distributed.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/core/sampler.h>
#include <lockstep/export.h>

// The parts of the loaders that do not depend on the dataset's type.
namespace lockstep::detail {

class BackwardCoordinator;
class RandomState;
struct LoaderPass;
using Indices = std::vector<size_t>;

/// One of LibTorch's samplers, or a user's.
struct AnySampler {
  template <class Sampler>
  explicit AnySampler(Sampler given) {  // NOLINT(*-value-param): some samplers can only be moved
    const auto sampler = std::make_shared<Sampler>(std::move(given));
    if constexpr (requires { sampler->reset(); }) {
      reset = [sampler] { sampler->reset(); };
    } else {
      reset = [sampler] { sampler->reset(std::nullopt); };
    }
    next = [sampler](size_t batch_size) {
      const auto batch = sampler->next(batch_size);
      return batch ? Indices(batch->begin(), batch->end()) : Indices();
    };
    if constexpr (std::derived_from<Sampler, torch::data::samplers::Sampler<>>)
      base = sampler.get();
  }

  std::function<void()> reset;
  /// Returns the next batch of that size, which is empty at the end of an epoch.
  std::function<Indices(size_t)> next;
  /// The sampler, for its `save` and `load`. It is null unless that derives from LibTorch's class.
  torch::data::samplers::Sampler<>* base = nullptr;
};

/// Decides which samples make each global batch, and which of them this rank loads. Both loaders
/// follow one. The order comes from the seed, or else from a sampler of the user's on rank 0.
class LOCKSTEP_API BatchPlan {
 public:
  BatchPlan(ProcessGroup group, int64_t samples, const SamplerOptions& options,
            std::optional<AnySampler> users_sampler = {}, Site site = {});

  int64_t batches_per_epoch() const { return seeded_.batches_per_epoch(); }
  void begin_epoch();
  /// A global batch, which is empty past the end of the epoch. With the user's sampler this is
  /// collective, and each batch must be asked for once, in order.
  Indices draw(int64_t epoch, int64_t index);
  /// This rank's share of a batch of that size, or one of `parts` micro-batches in that share.
  Share share(int64_t batch_size, int64_t part = 0, int64_t parts = 1) const;

  /// The user's loop over the batches runs for as long as the result lives.
  Scope begin_loop();
  /// Tells backward of the share that the loop is getting.
  void hand_out(int64_t batch_size, int64_t part = 0, int64_t parts = 1);
  /// The loop has had all batches.
  void complete_loop();

  /// Saves or loads the order of this epoch, of which `drawn` batches have been drawn.
  void checkpoint(Archive& archive, int64_t drawn);
  /// Whether a stored run that has drawn so many batches may have finished its epoch. Checkpoints
  /// that do not say come from a loader that joined a tail of fewer samples than ranks to the batch
  /// before it.
  bool ended_with_joined_tail(int64_t drawn) const;

 private:
  ProcessGroup group_;
  int64_t samples_;
  SamplerOptions options_;
  Sampler seeded_{samples_, options_};
  std::optional<AnySampler> users_sampler_;
  Site site_;
  std::shared_ptr<RandomState> generator_at_reset_;
  std::shared_ptr<BackwardCoordinator> coordinator_;
  std::shared_ptr<LoaderPass> pass_;
};

/// Where a `DataLoader` is in its plan. The batches that it has requested from its workers may be
/// several ahead of the one that it has handed out.
class LOCKSTEP_API LoaderPosition {
 public:
  using ReadSamples = std::function<std::vector<at::Tensor>(const Indices&)>;

  /// Collective. It reads a few samples on every rank, and throws if they differ.
  LoaderPosition(const ProcessGroup& group, std::optional<size_t> samples,
                 const torch::data::DataLoaderOptions& options, bool shuffle,
                 std::optional<AnySampler> sampler, const ReadSamples& read, Site site);
  LoaderPosition(const LoaderPosition&) = delete;
  LoaderPosition& operator=(const LoaderPosition&) = delete;

  /// Returns the result of `BatchPlan::begin_loop`.
  Scope begin_epoch();
  /// This rank's indices in the next batch to load.
  std::optional<Indices> next_request();
  /// There are no more requests until `begin_epoch`.
  void pause() { paused_ = true; }
  /// The oldest batch that was requested goes to the user.
  void hand_out();
  void end_epoch();

  const BatchPlan& plan() const { return plan_; }
  int64_t epoch() const { return epoch_; }
  /// The size of the batch that was handed out last, over all ranks.
  int64_t batch_size() const { return batch_size_; }
  at::Tensor own_rows(const at::Tensor& rows) const;
  void checkpoint(Archive& archive);

 private:
  BatchPlan plan_;
  int64_t epoch_ = 0;
  int64_t handed_out_ = 0;
  int64_t batch_size_ = 0;
  /// The batches after those, as far as they have been drawn. The first few have been requested.
  std::deque<Indices> ahead_;
  size_t requested_ = 0;
  bool exhausted_ = false;
  bool paused_ = false;
  bool resuming_ = false;
};

}  // namespace lockstep::detail
