#pragma once

#include <lockstep/core/batch_plan.h>

namespace lockstep::detail {

/// Yields the global batches of a loader, the same on every rank.
class BatchSource {
 public:
  using Indices = std::vector<size_t>;

  virtual ~BatchSource() = default;

  virtual int64_t batches_per_epoch() const = 0;
  virtual void begin_epoch() = 0;
  /// Each batch is asked for once, in order. The result is empty at the end of the epoch.
  virtual Indices draw(int64_t epoch, int64_t index) = 0;
  /// `drawn` is the number of batches that this epoch has yielded.
  virtual void checkpoint(Archive& archive, int64_t drawn) = 0;
};

/// Collective. The order follows from a seed that rank 0's generator gives.
std::unique_ptr<BatchSource> seeded_batches(const ProcessGroup& group, int64_t samples,
                                            const torch::data::DataLoaderOptions& options,
                                            bool shuffle, Site site);

/// Rank 0 draws each batch from its sampler, and sends it to the others.
std::unique_ptr<BatchSource> sampled_batches(const ProcessGroup& group, int64_t samples,
                                             const torch::data::DataLoaderOptions& options,
                                             AnySampler sampler, Site site);

}  // namespace lockstep::detail
