// All BatchNorm layers end in the operator `batch_norm`. lockstep puts a kernel in front of it,
// which knows a synchronised layer by a tag on one of its tensors, and passes all other calls on.
#include <fmt/format.h>
#include <torch/library.h>

#include <lockstep/core/sync_batch_norm.h>
#include <lockstep/core/transform/sync.h>

namespace lockstep {
namespace {

using detail::SyncedLayer;
using MaybeTensor = std::optional<at::Tensor>;

at::Tensor batch_norm_kernel(const at::Tensor& x, const MaybeTensor& weight,
                             const MaybeTensor& bias, const MaybeTensor& mean,
                             const MaybeTensor& variance, bool training, double momentum,
                             double eps, bool cudnn) {
  const at::Tensor none;
  const auto layer = static_pointer_cast<SyncedLayer>(
      detail::tag_of(mean && mean->defined() ? *mean : weight.value_or(none)));
  if (layer != nullptr && layer->back_to_training) training |= layer->back_to_training();
  if (layer == nullptr || !training)
    return at::native::batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn);
  return detail::sync_batch_norm(layer, x,
                                 {weight.value_or(none), bias.value_or(none), mean.value_or(none),
                                  variance.value_or(none), momentum, eps});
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

}  // namespace

void synchronize_batch_norm(const ProcessGroup& group, const ModelView& model) {
  for (const auto& [name, layer] : model.layers()) {
    std::function<bool()> back_to_training = layer->allow_any_share();
    // A model may have a BatchNorm of its own, under any name.
    if (!layer->is_batch_norm() && !layer->find("running_mean").defined()) continue;
    const std::string label = fmt::format("BatchNorm \"{}\"", name);
    if (!layer->norm_key().defined()) {
      throw std::invalid_argument(
          label +
          " has neither weights nor running statistics, so lockstep cannot tell its calls from "
          "others. Turn on its option affine or track_running_stats.");
    }
    install_kernel();
    detail::set_tag(layer->norm_key(), std::make_shared<SyncedLayer>(
                                           SyncedLayer{group, label, std::move(back_to_training)}));
  }
}

}  // namespace lockstep
