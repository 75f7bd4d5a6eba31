// All BatchNorm layers end in the operator `batch_norm`. lockstep puts a kernel in front of it,
// which knows a synchronised layer by a tag on one of its tensors, and passes all other calls on.
#include <c10/util/Synchronized.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <lockstep/comm/frontend.h>
#include <lockstep/core/sync_batch_norm.h>
#include <lockstep/core/transform/sync.h>

namespace lockstep {
namespace {

using detail::BackwardCoordinator;
using detail::SyncedLayer;
using MaybeTensor = std::optional<at::Tensor>;

/// What a BatchNorm's tensor is tagged with.
struct NormTag {
  /// The result of `Layer::allow_any_share`.
  std::function<bool()> back_to_training;
  /// It has expired if the layer was synchronised only while its model was attached.
  std::weak_ptr<SyncedLayer> layer;
  /// This owns it after `synchronize_batch_norm`.
  std::shared_ptr<SyncedLayer> for_good;
  /// A `DataParallel` synchronises it only on the rows that it has split.
  std::weak_ptr<void> only_when_split;

  bool is_active() const {
    const auto region = detail::current_region();
    return !layer.expired() && (region ? region->is_split : only_when_split.expired());
  }
};

// That of the latest model that was attached with shares.
c10::Synchronized<std::weak_ptr<BackwardCoordinator>>& watched_coordinator() {
  static auto* const instance = new c10::Synchronized<std::weak_ptr<BackwardCoordinator>>;
  return *instance;
}

// InstanceNorm and weight standardisation call `batch_norm` too, with a first dimension of 1.
void refuse_statistics_of_share(const at::Tensor& x, const detail::Region* region) {
  if (x.dim() < 2 || x.size(0) < 2) return;
  const auto coordinator = watched_coordinator().withLock([](auto& weak) { return weak.lock(); });
  const bool is_share = region != nullptr ? region->is_split && region->syncs_batch_norm
                                          : coordinator && coordinator->syncs_batch_norm() &&
                                                coordinator->shares.is_share(x.size(0));
  if (!is_share) return;
  throw std::invalid_argument(detail::reworded(fmt::format(
      "a BatchNorm of {} channels that is in no attached model, such as a clone's, would take its "
      "statistics from this rank's rows alone. Call synchronize_batch_norm on its model, or put "
      "that in eval mode. To accept it, set sync_batch_norm = false.",
      x.size(1))));
}

at::Tensor batch_norm_kernel(const at::Tensor& x, const MaybeTensor& weight,
                             const MaybeTensor& bias, const MaybeTensor& mean,
                             const MaybeTensor& variance, bool training, double momentum,
                             double eps, bool cudnn) {
  const at::Tensor none;
  const bool has_statistics = mean && mean->defined();
  const auto tag =
      static_pointer_cast<NormTag>(detail::tag_of(has_statistics ? *mean : weight.value_or(none)));
  const bool was_switched = tag && tag->back_to_training && tag->back_to_training();
  training |= was_switched;
  if (training) {
    const auto layer = tag ? tag->layer.lock() : nullptr;
    if (layer && tag->is_active()) {
      return detail::sync_batch_norm(layer, x,
                                     {weight.value_or(none), bias.value_or(none),
                                      mean.value_or(none), variance.value_or(none), momentum, eps});
    }
    if (!layer) refuse_statistics_of_share(x, detail::current_region().get());
    // The layer has left this case to us, and treats it as follows when it is not synchronised.
    if (tag && x.dim() > 1 && x.numel() == x.size(1)) {
      TORCH_CHECK(!was_switched && has_statistics,
                  "Expected more than 1 value per channel when training, got input size ",
                  x.sizes());
      training = false;
    }
  }
  return at::native::batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn);
}

// The libraries are never destroyed, which would take the kernel away again. In inference mode,
// calls go past the autograd keys.
void install_kernel() {
  using enum c10::DispatchKey;
  static auto* const libraries = new std::deque<torch::Library>;
  if (!libraries->empty()) return;
  for (const c10::DispatchKey key : {AutogradCPU, AutogradCUDA, CPU, CUDA}) {
    libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)
        .impl("batch_norm", TORCH_FN(batch_norm_kernel));
  }
}

// A model may have a BatchNorm of its own, under any name.
bool may_be_batch_norm(const ModelView::Entry& entry) {
  return entry.layer->is_batch_norm() || entry.layer->find("running_mean").defined();
}

/// Tags the model's layers, and calls `keep` with each tag and the owner of its layer.
void tag_layers(const ProcessGroup& group, const ModelView& model,
                const std::function<void(NormTag&, std::shared_ptr<SyncedLayer>)>& keep) {
  for (const ModelView::Entry& entry : model.layers()) {
    std::function<bool()> back_to_training = entry.layer->allow_any_share();
    if (!may_be_batch_norm(entry)) continue;
    const std::string label = fmt::format("BatchNorm \"{}\"", entry.name);
    const at::Tensor key = entry.layer->norm_key();
    if (!key.defined()) {
      throw std::invalid_argument(
          label +
          " has neither weights nor running statistics, so lockstep cannot tell its calls from "
          "others. Turn on its option affine or track_running_stats, or set sync_batch_norm = "
          "false.");
    }
    install_kernel();
    auto tag = static_pointer_cast<NormTag>(detail::tag_of(key));
    if (!tag) detail::set_tag(key, tag = std::make_shared<NormTag>());
    tag->back_to_training = std::move(back_to_training);
    auto layer = tag->layer.lock();
    if (!layer || &layer->group.communicator() != &group.communicator())
      tag->layer = layer = std::make_shared<SyncedLayer>(SyncedLayer{group, label});
    keep(*tag, std::move(layer));
  }
}

}  // namespace

void synchronize_batch_norm(const ProcessGroup& group, const ModelView& model) {
  tag_layers(group, model, [](NormTag& tag, auto layer) { tag.for_good = std::move(layer); });
}

bool detail::is_synchronized_now(const at::Tensor& norm_key) {
  const auto tag = static_pointer_cast<NormTag>(tag_of(norm_key));
  return tag && tag->is_active();
}

Scope detail::synchronize_while_attached(const Replica& replica) {
  if (!replica.options.sync_batch_norm || replica.group.size() == 1) return nullptr;
  install_kernel();
  if (!replica.sees_whole_batch)
    watched_coordinator().withLock(
        [&](auto& weak) { weak = BackwardCoordinator::of(replica.group); });
  const auto layers = std::make_shared<std::vector<std::shared_ptr<SyncedLayer>>>();
  // A script without BatchNorm keeps its optimiser.
  if (std::ranges::none_of(replica.model.layers(), may_be_batch_norm)) return nullptr;
  tag_layers(replica.group, replica.model, [&](NormTag& tag, auto layer) {
    layers->push_back(std::move(layer));
    if (replica.sees_whole_batch) tag.only_when_split = layers;
  });
  return layers;
}

}  // namespace lockstep
