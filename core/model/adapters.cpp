// The adapters for C++ and TorchScript modules. No other source of `core/` knows their classes.
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/model_view.h>

namespace lockstep {
namespace {

using detail::Layer;
using detail::NamedTensors;

std::shared_ptr<Layer> adapt(torch::nn::Module* module, bool is_inside_script);

// LibTorch's BatchNorm refuses a training batch of one value a channel before it calls the operator
// `batch_norm`. Just before that check it increments `num_batches_tracked`. So a kernel in front of
// `add_` puts the layer in eval mode, until the operator is called.
struct EvalSwitch {
  std::weak_ptr<torch::nn::Module> module;
  bool is_switched = false;
};

at::Tensor& count_batch(c10::DispatchKeySet keys, at::Tensor& self, const at::Scalar& other,
                        const at::Scalar& alpha) {
  if (const auto state = static_pointer_cast<EvalSwitch>(
          self.scalar_type() == at::kLong ? detail::tag_of(self) : nullptr)) {
    if (const auto module = state->module.lock(); module && module->is_training()) {
      module->eval();
      state->is_switched = true;
    }
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  return at::_ops::add__Scalar::redispatch(keys & kBelow, self, other, alpha);
}

class CppLayer : public Layer {
 public:
  explicit CppLayer(torch::nn::Module* module) : module_(module) {}

  std::string type() const override { return module_->name(); }
  NamedTensors parameters() const override { return module_->named_parameters(false).pairs(); }
  NamedTensors buffers() const override { return module_->named_buffers(false).pairs(); }
  bool is_training() const override { return module_->is_training(); }
  void train(bool on) override { module_->train(on); }
  std::shared_ptr<void> keep_alive() const override { return module_->weak_from_this().lock(); }
  nn::Block* block() const override { return dynamic_cast<nn::Block*>(module_); }
  nn::LinearImpl* linear() const override { return module_->as<nn::Linear>(); }

  Children children() const override {
    Children all;
    for (const auto& item : module_->named_children())
      all.emplace_back(item.key(),
                       adapt(item.value().get(), module_->as<nn::ScriptModule>() != nullptr));
    return all;
  }

  bool scales_grad_by_freq() const override {
    const auto scales = [](auto* layer) { return layer && layer->options.scale_grad_by_freq(); };
    return scales(module_->as<torch::nn::Embedding>()) ||
           scales(module_->as<torch::nn::EmbeddingBag>());
  }

  bool is_batch_norm() const override {
    return module_->as<nn::BatchNorm>() || module_->as<torch::nn::BatchNorm1d>() ||
           module_->as<torch::nn::BatchNorm2d>() || module_->as<torch::nn::BatchNorm3d>();
  }

  std::function<bool()> allow_any_share() override {
    auto* const ours = module_->as<nn::BatchNorm>();
    if (ours != nullptr) ours->synchronized = true;
    const at::Tensor counter = is_batch_norm() ? find("num_batches_tracked") : at::Tensor();
    if (ours != nullptr || !counter.defined()) return {};
    // The library is never destroyed, which would take the kernel away again.
    [[maybe_unused]] static const auto& installed =
        (new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
                            __LINE__))
            ->impl("add_.Scalar", TORCH_FN(count_batch));
    const auto state = std::make_shared<EvalSwitch>(EvalSwitch{module_->weak_from_this()});
    detail::set_tag(counter, state);
    return [state] {
      if (state->is_switched) state->module.lock()->train();
      return std::exchange(state->is_switched, false);
    };
  }

 protected:
  torch::nn::Module* module_;
};

class ScriptLayer final : public CppLayer {
 public:
  ScriptLayer(torch::nn::Module* module, bool is_outermost, std::shared_ptr<void> owner = {})
      : CppLayer(module), is_outermost_(is_outermost), owner_(std::move(owner)) {}

  void refresh_buffers() const override { script_.refresh_buffers(); }

  std::optional<nn::detail::TracedLayer> traced_layer() const override {
    return is_outermost_ ? nn::detail::find_traced_layer(script_.script()) : std::nullopt;
  }

  bool scales_grad_by_freq() const override {
    return script_.script().type()->findConstant("scale_grad_by_freq") == c10::IValue(true);
  }

  bool is_batch_norm() const override {
    return type().find("BatchNorm") != std::string::npos && !type().starts_with("Frozen") &&
           (script_.children().empty() || find("running_mean").defined());
  }

  std::function<bool()> allow_any_share() override {
    if (!is_outermost_) return {};
    nn::detail::allow_batches_of_one_value(script_.script());
    nn::detail::run_unoptimized(script_.script());
    return {};
  }

 private:
  const nn::ScriptModuleImpl& script_ = *module_->as<nn::ScriptModule>();
  bool is_outermost_;
  /// A view of a `torch::jit::Module` is the only owner of the modules that were made for it.
  std::shared_ptr<void> owner_;
};

std::shared_ptr<Layer> adapt(torch::nn::Module* module, bool is_inside_script) {
  if (module->as<nn::ScriptModule>() == nullptr) return std::make_shared<CppLayer>(module);
  return std::make_shared<ScriptLayer>(module, !is_inside_script);
}

}  // namespace

// Like LibTorch's own `Module::modules`, a view of a constant model can change its layers.
ModelView::ModelView(const torch::nn::Module& model)
    : root_(adapt(const_cast<torch::nn::Module*>(&model), false)) {}

ModelView::ModelView(const torch::jit::Module& model) {
  const auto module = std::make_shared<nn::ScriptModuleImpl>(model);
  root_ = std::make_shared<ScriptLayer>(module.get(), /*is_outermost=*/true, module);
}

}  // namespace lockstep
