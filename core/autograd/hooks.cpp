#include "hooks.h"

#include <list>
#include <shared_mutex>
#include <thread>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <lockstep/comm/frontend.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

// RecordFunction takes a plain function, so all this has to be found from anywhere.
struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<const c10::TensorImpl*, Hooked> parameters;
  std::list<std::pair<AutogradListener*, std::thread::id>> listeners;
  at::CallbackHandle callback = 0;
};

// It is never destroyed, since a model may be a static object.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

using PreHooks = std::vector<std::unique_ptr<autograd::FunctionPreHook>>;

// What lockstep puts in a tensor's one slot for a post-accumulate hook. It also holds the tag,
// since a tensor has no other place for a value that survives `set_data`.
struct SlotHook final : autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& tensor) override {
    if (error) {
      tensor.mutable_grad() = std::exchange(gradient_at_error, {});
      std::rethrow_exception(std::exchange(error, {}));
    }
    if (const Hooked hooked = find_hooked(tensor); hooked.listener != nullptr) {
      hooked.listener->after_accumulate(*hooked.parameter);
    } else if (users_hook) {
      (*users_hook)(tensor);
    }
  }

  std::unique_ptr<PostAccumulateGradHook> users_hook;
  /// The user's hooks on the gradient, during `hold_gradient_hooks`.
  PreHooks held_hooks;
  std::shared_ptr<void> tag;
  /// What `before_node` has caught, for the call above to throw, and the `.grad` that it has kept
  /// autograd from adding to.
  std::exception_ptr error;
  at::Tensor gradient_at_error;
};

// Puts lockstep's hook in the slot, around any other that is there.
SlotHook& take_slot(const at::Tensor& tensor) {
  auto& slot = autograd::impl::materialize_autograd_meta(tensor)->post_acc_grad_hooks_;
  if (dynamic_cast<SlotHook*>(slot.get()) == nullptr) {
    auto ours = std::make_unique<SlotHook>();
    ours->users_hook = std::move(slot);
    slot = std::move(ours);
  }
  return static_cast<SlotHook&>(*slot);
}

// This runs before every node of a backward. A tensor's own pre-hooks would not do, since
// `register_hook` removes those that it did not add. The slot is taken anew each time, because the
// user may have set another hook.
std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*record*/) {
  const auto node = autograd::get_current_node();
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node.get());
  if (leaf == nullptr) return nullptr;
  const Hooked hooked = find_hooked(leaf->variable);
  if (hooked.listener == nullptr) return nullptr;
  SlotHook& hook = take_slot(leaf->variable);
  hook.error = nullptr;
  try {
    hooked.listener->before_accumulate(*hooked.parameter);
  } catch (...) {
    hook.error = std::current_exception();  // LibTorch would only log an exception from here.
    hook.gradient_at_error = std::exchange(leaf->variable.mutable_grad(), {});
  }
  return nullptr;
}

struct PreHook final : autograd::FunctionPreHook {
  explicit PreHook(std::function<void(autograd::variable_list&)> edit) : edit(std::move(edit)) {}

  autograd::variable_list operator()(const autograd::variable_list& given) override {
    autograd::variable_list gradients = given;
    edit(gradients);
    return gradients;
  }

  std::function<void(autograd::variable_list&)> edit;
};

bool is_ours(const std::unique_ptr<autograd::FunctionPreHook>& hook) {
  return dynamic_cast<const PreHook*>(hook.get()) != nullptr;
}

}  // namespace

Scope hook_parameter(const at::Tensor& tensor, Parameter& parameter, AutogradListener& listener) {
  take_slot(tensor);
  const std::scoped_lock lock(registry().mutex);
  registry().parameters[tensor.unsafeGetTensorImpl()] = {&parameter, &listener};
  return defer([tensor] {
    const std::scoped_lock lock(registry().mutex);
    registry().parameters.erase(tensor.unsafeGetTensorImpl());
    SlotHook& hook = take_slot(tensor);
    if (!hook.tag)
      autograd::impl::set_post_acc_grad_hooks(tensor, std::exchange(hook.users_hook, {}));
  });
}

Scope hook_backward(AutogradListener& listener) {
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  if (all.listeners.empty()) {
    all.callback = at::addGlobalCallback(
        at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  }
  return defer([&all, entry = all.listeners.emplace(all.listeners.begin(), &listener,
                                                    std::this_thread::get_id())] {
    const std::scoped_lock lock(all.mutex);
    all.listeners.erase(entry);
    if (all.listeners.empty()) at::removeCallback(all.callback);
  });
}

AutogradListener* listener_of_this_thread() {
  const std::shared_lock lock(registry().mutex);
  for (const auto& [listener, thread] : registry().listeners) {
    if (thread == std::this_thread::get_id()) return listener;
  }
  return nullptr;
}

Hooked find_hooked(const at::Tensor& tensor) {
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().parameters.find(tensor.unsafeGetTensorImpl());
  return found != registry().parameters.end() ? found->second : Hooked();
}

Scope insert_hook(PreHooks& hooks, size_t position,
                  std::function<void(autograd::variable_list&)> edit) {
  hooks.insert(hooks.begin() + position, std::make_unique<PreHook>(std::move(edit)));
  return defer([&hooks, inserted = hooks[position].get()] {
    std::erase_if(hooks, [&](const auto& hook) { return hook.get() == inserted && is_ours(hook); });
  });
}

bool has_gradient_hooks(const at::Tensor& leaf) {
  const autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(leaf);
  if (meta == nullptr) return false;
  const auto* const slot = dynamic_cast<SlotHook*>(meta->post_acc_grad_hooks_.get());
  return !std::ranges::all_of(meta->hooks_, is_ours) ||
         (slot != nullptr && !slot->held_hooks.empty());
}

Scope hold_gradient_hooks(const at::Tensor& leaf, double factor) {
  PreHooks& hooks = autograd::impl::materialize_autograd_meta(leaf)->hooks_;
  if (hooks.empty() && factor == 1) return nullptr;
  take_slot(leaf).held_hooks = std::exchange(hooks, {});
  const auto scale = [factor](autograd::variable_list& gradients) {
    at::Tensor& gradient = gradients[0];
    if (gradient.defined() && factor != 1) gradient = factor > 0 ? gradient * factor : at::Tensor();
  };
  return defer([leaf, &hooks, scales = insert_hook(hooks, 0, scale)]() mutable {
    scales.reset();
    PreHooks held = std::exchange(take_slot(leaf).held_hooks, {});
    hooks.insert(hooks.begin(), std::move_iterator(held.begin()), std::move_iterator(held.end()));
  });
}

at::Tensor run_gradient_hooks(const at::Tensor& leaf, const at::Tensor& gradient) {
  autograd::variable_list gradients{gradient};
  for (const PreHooks* hooks : {&take_slot(leaf).held_hooks, &autograd::impl::hooks(leaf)}) {
    for (const auto& hook : *hooks) {
      if (!is_ours(hook)) gradients = (*hook)(gradients);
    }
  }
  return gradients[0];
}

void run_post_accumulate_hook(const at::Tensor& leaf) {
  if (const auto& hook = take_slot(leaf).users_hook) (*hook)(leaf);
}

void set_tag(const at::Tensor& tensor, std::shared_ptr<void> tag) {
  take_slot(tensor).tag = std::move(tag);
}

std::shared_ptr<void> tag_of(const at::Tensor& tensor) {
  const auto* const meta = tensor.defined() ? autograd::impl::get_autograd_meta(tensor) : nullptr;
  const auto* const hook =
      meta ? dynamic_cast<SlotHook*>(meta->post_acc_grad_hooks_.get()) : nullptr;
  return hook != nullptr ? hook->tag : nullptr;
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

bool backward_accumulates_everything() {
  const auto* const chosen_inputs = autograd::get_current_graph_task_exec_info();
  return chosen_inputs != nullptr && chosen_inputs->empty();
}

bool backward_keeps_graph() { return autograd::get_current_graph_task_keep_graph(); }

std::vector<at::Tensor> before_backward_of(const std::function<std::vector<at::Tensor>()>& forward,
                                           const std::function<void()>& hook) {
  const uint64_t first_node = at::sequence_number::peek();
  std::vector<at::Tensor> outputs = forward();
  for (at::Tensor& output : outputs) {
    if (!output.defined() || !output.requires_grad()) continue;
    // An in-place edit of a view drops the view's own nodes, and keeps those of its base.
    auto node = (output.is_view() ? output._base() : output).grad_fn();
    // An output that is older than `forward`, such as its input, needs a node of its own.
    if (!node || node->sequence_nr() < first_node) {
      output = output.alias();
      node = output.grad_fn();
    }
    node->add_pre_hook(std::make_unique<PreHook>([hook](autograd::variable_list&) { hook(); }));
  }
  return outputs;
}

void forbid_backward(const at::Tensor& tensor, std::string message) {
  autograd::set_history(tensor, make_node<autograd::Error>(reworded(std::move(message))));
}

Scope with_own_version_counter(const at::Tensor& tensor) {
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  if (impl->is_inference()) return nullptr;
  const c10::VariableVersion shared = impl->version_counter();
  impl->set_version_counter(c10::VariableVersion(shared.current_version()));
  return defer([=] { tensor.unsafeGetTensorImpl()->set_version_counter(shared); });
}

Scope with_new_accumulators(const std::vector<at::Tensor>& leaves) {
  const auto aside = std::make_shared<std::vector<autograd::AutogradMeta>>(leaves.size());
  const auto swap = [=] {
    for (size_t index = 0; index < leaves.size(); ++index) {
      autograd::AutogradMeta& own = *autograd::impl::materialize_autograd_meta(leaves[index]);
      own.grad_accumulator_.swap((*aside)[index].grad_accumulator_);
      own.hooks_.swap((*aside)[index].hooks_);
    }
  };
  swap();
  return defer(swap);
}

}  // namespace lockstep::detail
