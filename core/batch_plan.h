#pragma once

#include <torch/data/dataloader_options.h>
#include <torch/data/samplers/distributed.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/core/sampler.h>

// The part of `DataLoader` that does not depend on the dataset's type.
namespace lockstep::detail {

/// This rank's indices. `size()` is at least 1, because LibTorch's loader rejects empty requests.
struct ShareRequest {
  std::vector<size_t> indices;

  size_t size() const { return std::max<size_t>(indices.size(), 1); }
  bool empty() const { return size() == 0; }
};

/// One of LibTorch's samplers, or a user's.
struct AnySampler {
  using Indices = std::vector<size_t>;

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
  /// It is empty at the end of an epoch.
  std::function<Indices(size_t)> next;
  /// For saving and loading. It is null if the sampler has another base class.
  torch::data::samplers::Sampler<>* base = nullptr;
};

/// Decides which samples make each global batch, and which of them this rank loads.
class BatchPlan {
 public:
  using ReadSamples = std::function<std::vector<at::Tensor>(const std::vector<size_t>&)>;

  /// Collective. The batches come from `lockstep::Sampler`.
  BatchPlan(const ProcessGroup& group, std::optional<size_t> samples,
            const torch::data::DataLoaderOptions& options, bool shuffle, Site site);
  /// Collective. They come from rank 0's sampler.
  BatchPlan(const ProcessGroup& group, std::optional<size_t> samples,
            const torch::data::DataLoaderOptions& options, AnySampler sampler, Site site);
  BatchPlan(const BatchPlan&) = delete;
  BatchPlan& operator=(const BatchPlan&) = delete;
  ~BatchPlan();

  /// Collective. Reads a few samples on every rank, and warns if they differ.
  void compare_datasets(const ReadSamples& read);

  void begin_epoch();
  /// The next batch to load, which may be several ahead of the one in hand.
  std::optional<ShareRequest> next_request();
  /// There are no more requests until `begin_epoch`.
  void pause();
  /// The oldest batch that was requested goes to the user.
  void hand_out();
  void end_epoch();

  int64_t epoch() const;
  int64_t batches_per_epoch() const;
  int64_t batch_size() const;
  at::Tensor own_rows(const at::Tensor& rows) const;
  void checkpoint(Archive& archive);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace lockstep::detail
