#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/data/dataloader.h>
#include <torch/data/samplers/random.h>
#include <torch/data/samplers/sequential.h>

#include <lockstep/core/batch_plan.h>

namespace lockstep {
namespace detail {

/// This rank's indices. `size()` is at least 1, because LibTorch's loader rejects empty requests.
struct ShareRequest {
  size_t size() const { return std::max<size_t>(indices.size(), 1); }
  bool empty() const { return size() == 0; }

  Indices indices;
};

/// LibTorch's sampler interface over a `LoaderPosition`.
struct ShareSampler {
  using BatchRequestType = ShareRequest;

  void reset() {}
  std::optional<ShareRequest> next(size_t /*batch_size*/) const {
    auto indices = position->next_request();
    return indices ? std::optional(ShareRequest{std::move(*indices)}) : std::nullopt;
  }

  LoaderPosition* position;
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
      try {
        return dataset.get_batch(request.indices);
      } catch (const c10::Error& error) {
        throw std::invalid_argument(c10::str(
            "this rank's share is empty, and the dataset cannot make an empty batch (",
            error.what_without_backtrace(),
            "). Give the batch's type a member such as `auto tensors() { return std::tie(image, "
            "mask); }`, or set drop_last."));
      }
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

/// Whether a dataset's samples can be asked for by their indices. A stream's cannot.
template <class Dataset>
constexpr bool kHasIndices =
    requires(Dataset dataset, std::vector<size_t> indices) { dataset.get_batch(indices); };

/// Stops the build with one error. It returns LibTorch's loader, so that no further errors follow.
template <class Dataset, class... Arguments>
auto refuse_stream(Dataset dataset, Arguments... arguments) {
  static_assert(kHasIndices<Dataset>,
                "lockstep cannot share out a stream or a ChunkDataset: give each rank its own part "
                "through torch::data::make_data_loader, and loop while (group.any(has_batch)).");
  return torch::data::make_data_loader(std::move(dataset), std::move(arguments)...);
}

}  // namespace detail

/// Each pass over it is one epoch of this rank's shares. Every rank gets the same number of
/// batches.
template <class Dataset>
class DataLoader {
  using Inner =
      torch::data::StatelessDataLoader<detail::ShareDataset<Dataset>, detail::ShareSampler>;

 public:
  using Batch = Dataset::BatchType;

  /// Use `make_data_loader`. Without a sampler, `shuffle` decides the order.
  DataLoader(const ProcessGroup& group, Dataset dataset, torch::data::DataLoaderOptions options,
             bool shuffle, std::optional<detail::AnySampler> sampler, Site site)
      : position_(group, dataset.size(), options, shuffle, std::move(sampler), reader_of(dataset),
                  site) {
    inner_.emplace(detail::ShareDataset<Dataset>{std::move(dataset), group.device()},
                   detail::ShareSampler{&position_},
                   options.drop_last(false).enforce_ordering(true));
  }

  /// Starts the next epoch, or goes on where a checkpoint left off.
  torch::data::Iterator<Batch> begin() {
    // A loop that broke off has left batches in flight.
    position_.pause();
    while (current_ && *current_ != inner_->end()) ++*current_;
    current_.reset();
    return torch::data::Iterator<Batch>(std::make_unique<torch::data::detail::ValidIterator<Batch>>(
        [this, loop = position_.begin_epoch()] { return next(); }));
  }
  torch::data::Iterator<Batch> end() { return inner_->end(); }

  /// The number of epochs that are over.
  int64_t epoch() const { return position_.epoch(); }
  /// With a sampler of your own, this assumes that it yields as many samples as the dataset has.
  int64_t batches_per_epoch() const { return position_.plan().batches_per_epoch(); }

  /// The size of the batch that is in hand, over all ranks.
  int64_t batch_size() const { return position_.batch_size(); }
  /// This rank's part of a tensor that has one row for each sample of that batch.
  at::Tensor own_rows(const at::Tensor& rows) const { return position_.own_rows(rows); }

  /// The batch that is in hand counts as done.
  void checkpoint(Archive& archive) { position_.checkpoint(archive); }

 private:
  // A copy is read, in case the dataset has a generator of its own.
  static detail::LoaderPosition::ReadSamples reader_of(const Dataset& dataset) {
    return [copy = dataset](const detail::Indices& indices) mutable {
      Batch batch = copy.get_batch(indices);
      std::vector<at::Tensor> tensors;
      detail::for_each_tensor</*kMaySkip=*/true>(
          batch, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
      return tensors;
    };
  }

  std::optional<Batch> next() {
    current_ ? ++*current_ : current_.emplace(inner_->begin());
    if (*current_ == inner_->end()) {
      position_.end_epoch();
      return {};
    }
    position_.hand_out();
    return std::move(**current_);
  }

  detail::LoaderPosition position_;
  std::optional<Inner> inner_;
  std::optional<torch::data::Iterator<Batch>> current_;
};

/// Collective, and so is iterating over the result. Like torch::data::make_data_loader: the batches
/// are exactly those that rank 0's `sampler` yields, a short last one included. Each is split into
/// shares that differ by at most one, and a rank without samples gets zero rows. For a GPU, the
/// tensors are in pinned memory.
///
/// If the ranks' generators are in the same state, it gives all but rank 0 a seed of their own, so
/// that augmentation and dropout differ between them. It throws if their datasets differ.
template <class Dataset, class Sampler>
  requires requires(Sampler sampler) { sampler.next(size_t{1}); }
// NOLINTNEXTLINE(*-value-param): some samplers can only be moved
auto make_data_loader(const ProcessGroup& group, Dataset dataset, Sampler sampler,
                      torch::data::DataLoaderOptions options, Site site = Site::current()) {
  if constexpr (detail::kHasIndices<Dataset>) {
    return std::make_unique<DataLoader<Dataset>>(group, std::move(dataset), options, false,
                                                 detail::AnySampler(std::move(sampler)), site);
  } else {
    return detail::refuse_stream(std::move(dataset), std::move(sampler), options);
  }
}

/// Collective. The same with lockstep's own shuffle, and iterating is then not collective.
template <class Order = torch::data::samplers::RandomSampler, class Dataset>
auto make_data_loader(const ProcessGroup& group, Dataset dataset,
                      torch::data::DataLoaderOptions options, Site site = Site::current()) {
  constexpr bool kShuffle = std::is_same_v<Order, torch::data::samplers::RandomSampler>;
  if constexpr (!detail::kHasIndices<Dataset>) {
    return detail::refuse_stream(std::move(dataset), options);
  } else if constexpr (kShuffle ||
                       std::is_same_v<Order, torch::data::samplers::SequentialSampler>) {
    return std::make_unique<DataLoader<Dataset>>(group, std::move(dataset), options, kShuffle,
                                                 std::nullopt, site);
  } else {
    Order sampler(dataset.size().value());
    return make_data_loader(group, std::move(dataset), std::move(sampler), options, site);
  }
}

}  // namespace lockstep
