#include "autograd.h"

#include <list>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

struct GradientHook final : autograd::PostAccumulateGradHook {
  GradientHook(Slot& slot, std::function<void()> hook) : slot(slot), hook(std::move(hook)) {}

  void operator()(const at::Tensor& parameter) override {
    if (earlier) (*earlier)(parameter);
    hook();
  }

  Slot& slot;
  std::function<void()> hook;
  std::unique_ptr<PostAccumulateGradHook> earlier;
};

GradientHook* hook_of(const at::Tensor& parameter) {
  auto* const meta = autograd::impl::get_autograd_meta(parameter);
  return meta == nullptr ? nullptr : dynamic_cast<GradientHook*>(meta->post_acc_grad_hooks_.get());
}

// RecordFunction takes a plain function, so the observers have to be found from anywhere.
struct Observers {
  std::mutex mutex;
  std::list<std::function<void(const at::Tensor&)>> all;
};

Observers& observers() {
  static Observers instance;
  return instance;
}

std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*record*/) {
  const auto node = autograd::get_current_node();
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node.get());
  if (leaf == nullptr || hook_of(leaf->variable) != nullptr) return nullptr;
  const std::scoped_lock lock(observers().mutex);
  for (const auto& observer : observers().all) observer(leaf->variable);
  return nullptr;
}

}  // namespace

Scope hook_gradient(const at::Tensor& parameter, Slot& slot, std::function<void()> hook) {
  auto ours = std::make_unique<GradientHook>(slot, std::move(hook));
  auto& place = autograd::impl::materialize_autograd_meta(parameter)->post_acc_grad_hooks_;
  ours->earlier = std::move(place);
  place = std::move(ours);
  return {nullptr, [parameter](void*) {
            if (GradientHook* const found = hook_of(parameter)) {
              auto earlier = std::move(found->earlier);
              autograd::impl::set_post_acc_grad_hooks(parameter, std::move(earlier));
            }
          }};
}

Slot* slot_of(const at::Tensor& parameter) {
  const GradientHook* const hook = hook_of(parameter);
  return hook == nullptr ? nullptr : &hook->slot;
}

void at_end_of_backward(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback([callback = std::move(callback)] {
    // A backward that ends inside a node was started by that node, and the real one goes on.
    const auto outer = autograd::get_current_node();
    if (!outer) return callback();
    const auto once = std::make_shared<std::function<void()>>(callback);
    outer->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
        [once](const autograd::variable_list& outputs, const autograd::variable_list&) {
          if (*once) at_end_of_backward(std::exchange(*once, {}));
          return outputs;
        }));
  });
}

int current_backward() { return autograd::get_current_graph_task_id(); }

bool backward_only_accumulates() {
  const auto* const chosen_inputs = autograd::get_current_graph_task_exec_info();
  return chosen_inputs != nullptr && chosen_inputs->empty() && !at::GradMode::is_enabled();
}

Scope observe_foreign_leaves(std::function<void(const at::Tensor&)> observer) {
  const auto handle = at::addGlobalCallback(
      at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  const std::scoped_lock lock(observers().mutex);
  const auto entry = observers().all.insert(observers().all.end(), std::move(observer));
  return {nullptr, [handle, entry](void*) {
            at::removeCallback(handle);
            const std::scoped_lock lock(observers().mutex);
            observers().all.erase(entry);
          }};
}

}  // namespace lockstep::detail
