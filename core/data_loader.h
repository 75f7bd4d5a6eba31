#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/data/dataloader.h>
#include <torch/data/samplers/random.h>
#include <torch/data/samplers/sequential.h>

#include <lockstep/comm/process_group.h>
#include <lockstep/core/archive.h>
#include <lockstep/core/sampler.h>

namespace lockstep {
namespace detail {

/// Where a loader stands.
struct LoaderPosition {
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// The batches of this epoch that have been handed out.
  int64_t batch = 0;
};

/// This rank's indices. LibTorch's loader refuses an empty request, so this never says that it is.
struct ShareRequest {
  std::vector<size_t> indices;

  size_t size() const { return std::max<size_t>(indices.size(), 1); }
  bool empty() const { return size() == 0; }
};

/// LibTorch's sampler interface over `Sampler`. Each reset starts from the position.
class ShareSampler {
 public:
  using BatchRequestType = ShareRequest;

  /// Collective.
  ShareSampler(const ProcessGroup& group, std::optional<size_t> samples, SamplerOptions options,
               std::shared_ptr<LoaderPosition> position, Site site);

  int64_t batches_per_epoch() const { return sampler_.batches_per_epoch(); }
  void reset();
  std::optional<ShareRequest> next(size_t /*batch_size*/);

 private:
  int rank_;
  int ranks_;
  int64_t samples_;
  SamplerOptions options_;
  Sampler sampler_;
  std::shared_ptr<LoaderPosition> position_;
  LoaderPosition next_;
};

template <class Dataset>
struct ShareDataset {
  using BatchType = Dataset::BatchType;
  using BatchRequestType = ShareRequest;

  BatchType get_batch(const ShareRequest& request) {
    // A new thread starts out on GPU 0.
    const c10::DeviceGuard guard(device);
    if (!request.indices.empty()) return pinned(dataset.get_batch(request.indices));
    // Nothing can be stacked from no samples, so an empty share is one sample cut to zero rows.
    BatchType batch = dataset.get_batch(std::vector<size_t>{0});
    if constexpr (requires { batch.pop_back(); }) {
      batch.clear();  // a list of samples, not stacked
    } else if constexpr (kShowsTensors<BatchType>) {
      for_each_tensor(batch, [](at::Tensor& tensor) {
        if (tensor.defined() && tensor.dim() > 0) tensor = tensor.narrow(0, 0, 0);
      });
    } else {
      return dataset.get_batch(request.indices);
    }
    return batch;
  }

  // Only from pinned memory does a copy to the GPU run while the host goes on.
  BatchType pinned(BatchType batch) const {
    if (!device.is_cuda()) return batch;
    for_each_tensor</*kMaySkip=*/true>(batch, [](at::Tensor& tensor) {
      if (tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided) {
        // Pinning keeps the strides, which an expanded tensor cannot, and a column should not.
        tensor =
            (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
      }
    });
    return batch;
  }

  Dataset dataset;
  c10::Device device;
};

}  // namespace detail

/// Each pass over it is one epoch of this rank's shares. Every rank gets the same number of
/// batches.
template <class Dataset>
class DataLoader {
  using Inner =
      torch::data::StatelessDataLoader<detail::ShareDataset<Dataset>, detail::ShareSampler>;

 public:
  using Batch = Dataset::BatchType;

  DataLoader(const ProcessGroup& group, Dataset dataset, torch::data::DataLoaderOptions options,
             bool shuffle, Site site) {
    detail::ShareSampler sampler(group, dataset.size(),
                                 {.batch_size = static_cast<int64_t>(options.batch_size()),
                                  .shuffle = shuffle,
                                  .drop_last = options.drop_last(),
                                  .smallest_batch = group.size()},
                                 position_, site);
    batches_ = sampler.batches_per_epoch();
    inner_.emplace(detail::ShareDataset<Dataset>{std::move(dataset), group.device()},
                   std::move(sampler), options.drop_last(false).enforce_ordering(true));
  }

  /// Starts the next epoch, or goes on where a checkpoint left off.
  torch::data::Iterator<Batch> begin() {
    if (!std::exchange(resuming_, false) && position_->batch > 0) next_epoch();
    // A loop that broke off has left batches in flight.
    while (current_ && *current_ != inner_->end()) ++*current_;
    current_.reset();
    return torch::data::Iterator<Batch>(
        std::make_unique<torch::data::detail::ValidIterator<Batch>>([this] { return next(); }));
  }
  torch::data::Iterator<Batch> end() { return inner_->end(); }

  /// The number of epochs that are over.
  int64_t epoch() const { return position_->epoch; }
  int64_t batches_per_epoch() const { return batches_; }

  /// The batch that is in hand counts as done.
  void checkpoint(Archive& archive) {
    archive.field("seed", position_->seed);
    archive.field("epoch", position_->epoch);
    archive.field("batch", position_->batch);
    resuming_ |= archive.loading();
  }

 private:
  std::optional<Batch> next() {
    current_ ? ++*current_ : current_.emplace(inner_->begin());
    if (*current_ == inner_->end()) {
      next_epoch();
      return {};
    }
    ++position_->batch;
    return std::move(**current_);
  }

  void next_epoch() { *position_ = {position_->seed, position_->epoch + 1, 0}; }

  std::shared_ptr<detail::LoaderPosition> position_ = std::make_shared<detail::LoaderPosition>();
  int64_t batches_ = 0;
  bool resuming_ = false;
  std::optional<Inner> inner_;
  std::optional<torch::data::Iterator<Batch>> current_;
};

/// Collective. Like torch::data::make_data_loader, and the batch size is still the global one. It
/// reshuffles each epoch, and splits each batch into shares that differ by at most one. Nothing is
/// padded or dropped: a tail of fewer samples than ranks joins the batch before it. For a GPU, the
/// batches' tensors are in pinned memory.
///
/// If the ranks' generators are in the same state, it gives each rank a seed of its own, so that
/// augmentation and dropout differ between them.
template <class Order = torch::data::samplers::RandomSampler, class Dataset>
std::unique_ptr<DataLoader<Dataset>> make_data_loader(const ProcessGroup& group, Dataset dataset,
                                                      torch::data::DataLoaderOptions options,
                                                      Site site = Site::current()) {
  constexpr bool kShuffle = std::is_same_v<Order, torch::data::samplers::RandomSampler>;
  static_assert(
      kShuffle || std::is_same_v<Order, torch::data::samplers::SequentialSampler>,
      "the order is RandomSampler or SequentialSampler; see lockstep::Sampler for others");
  return std::make_unique<DataLoader<Dataset>>(group, std::move(dataset), options, kShuffle, site);
}

}  // namespace lockstep
