// LibTorch's and TorchScript's BatchNorm layers all end in the operator `batch_norm`. lockstep puts
// a kernel in front of it, which knows a synchronised layer by a tag on its `running_mean`.
#include <fmt/format.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include <lockstep/core/sync_batch_norm.h>
#include <lockstep/core/transform/batch_norm.h>
#include <lockstep/nn/script_module.h>

namespace lockstep {
namespace {

using detail::SyncedLayer;

struct StockLayer {
  c10::intrusive_ptr<SyncedLayer> synced;
  /// Empty for a script's layer.
  std::weak_ptr<torch::nn::Module> module;
  /// See `count_batch`.
  bool poses_as_eval = false;
};

StockLayer* layer_of(const std::optional<at::Tensor>& tensor) {
  return tensor ? static_cast<StockLayer*>(detail::tag_of(*tensor)) : nullptr;
}

// LibTorch's forward refuses a training batch of one value a channel before it calls the operator,
// but one rank's share may well be that small. Just before that check it increments
// `num_batches_tracked`. So from that increment until `batch_norm`, the layer is in eval mode.
at::Tensor& count_batch(c10::DispatchKeySet keys, at::Tensor& self, const at::Scalar& other,
                        const at::Scalar& alpha) {
  if (StockLayer* const layer = self.scalar_type() == at::kLong ? layer_of(self) : nullptr) {
    if (const auto module = layer->module.lock(); module && module->is_training()) {
      module->eval();
      layer->poses_as_eval = true;
    }
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  return at::_ops::add__Scalar::redispatch(keys & kBelow, self, other, alpha);
}

at::Tensor stock_batch_norm(const at::Tensor& x, const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const std::optional<at::Tensor>& mean,
                            const std::optional<at::Tensor>& variance, bool training,
                            double momentum, double eps, bool cudnn) {
  StockLayer* const layer = layer_of(mean && mean->defined() ? mean : weight);
  if (layer != nullptr && std::exchange(layer->poses_as_eval, false)) {
    layer->module.lock()->train();
    training = true;
  }
  if (layer == nullptr || !training) {
    return at::native::batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn);
  }
  const at::Tensor none;
  return detail::sync_batch_norm(layer->synced, x,
                                 {weight.value_or(none), bias.value_or(none), mean.value_or(none),
                                  variance.value_or(none), momentum, eps});
}

// The libraries are never destroyed, which would take the kernels away again.
void install_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    const auto library = [](c10::DispatchKey key) -> torch::Library& {
      static auto* const all = new std::deque<torch::Library>;
      return all->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    };
    using enum c10::DispatchKey;
    // In inference mode, calls go past the autograd keys.
    for (const c10::DispatchKey key : {AutogradCPU, AutogradCUDA, CPU, CUDA}) {
      library(key).impl("batch_norm", TORCH_FN(stock_batch_norm));
    }
    library(BackendSelect).impl("add_.Scalar", TORCH_FN(count_batch));
  });
}

at::Tensor own_tensor(const torch::nn::Module& module, const std::string& name) {
  const auto buffers = module.named_buffers(/*recurse=*/false);
  const auto parameters = module.named_parameters(/*recurse=*/false);
  const at::Tensor* const found = buffers.contains(name) ? &buffers[name] : parameters.find(name);
  return found != nullptr ? *found : at::Tensor();
}

// The tensor by which the kernel knows the layer.
at::Tensor tagged_tensor(const torch::nn::Module& module) {
  const at::Tensor mean = own_tensor(module, "running_mean");
  return mean.defined() ? mean : own_tensor(module, "weight");
}

void synchronize_stock(torch::nn::Module& module, c10::intrusive_ptr<SyncedLayer> synced) {
  const at::Tensor tagged = tagged_tensor(module);
  if (!tagged.defined()) {
    throw std::invalid_argument(fmt::format(
        "{} has neither weights nor running statistics, so lockstep cannot tell its calls from "
        "others. Turn on its option affine or track_running_stats.",
        synced->label));
  }
  install_kernels();
  const auto layer = std::make_shared<StockLayer>(StockLayer{std::move(synced)});
  detail::set_tag(tagged, layer);
  const at::Tensor counter = own_tensor(module, "num_batches_tracked");
  if (!counter.defined() || module.as<nn::ScriptModule>() != nullptr) return;
  layer->module = module.weak_from_this();
  detail::set_tag(counter, layer);
}

}  // namespace

bool detail::is_batch_norm(const torch::nn::Module& module) {
  if (module.as<nn::ScriptModule>() != nullptr) {
    const std::string& type = module.name();
    return type.find("BatchNorm") != std::string::npos && !type.starts_with("Frozen") &&
           (module.children().empty() || tagged_tensor(module).defined());
  }
  return module.as<nn::BatchNorm>() || module.as<torch::nn::BatchNorm1d>() ||
         module.as<torch::nn::BatchNorm2d>() || module.as<torch::nn::BatchNorm3d>();
}

bool detail::is_synchronized(const torch::nn::Module& batch_norm) {
  const auto* const own = batch_norm.as<nn::BatchNorm>();
  return own != nullptr ? bool(own->synchronized) : layer_of(tagged_tensor(batch_norm)) != nullptr;
}

void synchronize_batch_norm(const ProcessGroup& group, torch::nn::Module& model) {
  for (const auto& [prefix, script] : nn::detail::scripts_of(model)) {
    nn::detail::allow_batches_of_one_value(script->script());
    nn::detail::run_unoptimized(script->script());
  }
  for (const auto& [prefix, module] : nn::detail::modules_of(model)) {
    const auto* const script = module->as<nn::ScriptModule>();
    // A script may have a BatchNorm of its own, under any name.
    const bool has_statistics = script != nullptr && own_tensor(*module, "running_mean").defined();
    if (!detail::is_batch_norm(*module) && !has_statistics) continue;
    auto synced = c10::make_intrusive<SyncedLayer>(
        group, fmt::format("BatchNorm \"{}\"", prefix.substr(0, prefix.size() - 1)));
    auto* const own = module->as<nn::BatchNorm>();
    if (own == nullptr) {
      synchronize_stock(*module, std::move(synced));
      continue;
    }
    own->synchronized = [synced](nn::BatchNormImpl& self, const at::Tensor& x) {
      return detail::sync_batch_norm(synced, x,
                                     {self.weight, self.bias, self.running_mean, self.running_var,
                                      self.momentum, self.eps, self.num_batches_tracked});
    };
  }
}

void synchronize_batch_norm(const ProcessGroup& group, const torch::jit::Module& model) {
  if (const auto traced = nn::detail::find_traced_layer(model); traced && !traced->is_training) {
    throw std::invalid_argument(fmt::format(
        "this model was traced in eval mode, as {} shows, so its BatchNorm layers never use a "
        "batch's statistics. Export it with torch.jit.script.",
        traced->description));
  }
  synchronize_batch_norm(group, *nn::ScriptModule(model));
}

}  // namespace lockstep
