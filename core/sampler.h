#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <lockstep/export.h>

namespace lockstep {

/// A run of consecutive samples.
struct Share {
  int64_t begin = 0;
  int64_t size = 0;
};

/// One of `parts` runs that make up `samples` and differ in size by at most one, larger ones first.
LOCKSTEP_API Share share_of(int64_t samples, int64_t part, int64_t parts);

struct SamplerOptions {
  /// Over all ranks.
  int64_t batch_size = 1;
  bool shuffle = true;
  uint64_t seed = 0;
  /// Leaves out a last batch that is short.
  bool drop_last = false;
};

/// Cuts each epoch into global batches, in which every sample appears once. It knows no ranks, so
/// the batches are the same on any number of them.
class LOCKSTEP_API Sampler {
 public:
  Sampler(int64_t samples, const SamplerOptions& options);

  int64_t batches_per_epoch() const;

  /// The indices of a batch, valid until the next call. Epochs and batches count from 0.
  std::span<const int64_t> batch(int64_t epoch, int64_t index);

 private:
  SamplerOptions options_;
  int64_t samples_;
  std::vector<int64_t> order_;
  int64_t epoch_ = -1;
};

}  // namespace lockstep
