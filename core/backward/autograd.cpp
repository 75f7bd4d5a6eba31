#include "autograd.h"

#include <list>

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <lockstep/core/params/parameter_state.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

struct ParameterHook final : autograd::PostAccumulateGradHook {
  ParameterHook(ParameterState& parameter, AutogradListener& listener)
      : parameter(parameter), listener(listener) {}

  // It is called from a RecordFunction callback, whose exceptions LibTorch would only log.
  void before() noexcept {
    try {
      error = nullptr;
      listener.before_accumulate(parameter);
    } catch (...) {
      error = std::current_exception();
    }
  }

  void operator()(const at::Tensor& tensor) override {
    if (error) std::rethrow_exception(std::exchange(error, {}));
    if (earlier) (*earlier)(tensor);
    listener.after_accumulate(parameter);
  }

  ParameterState& parameter;
  AutogradListener& listener;
  std::unique_ptr<PostAccumulateGradHook> earlier;
  std::exception_ptr error;
};

ParameterHook* hook_of(const at::Tensor& tensor) {
  auto* const meta = autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? nullptr : dynamic_cast<ParameterHook*>(meta->post_acc_grad_hooks_.get());
}

// A tensor has no place for a value of ours that survives `set_data`, except that of its hook.
struct TagHook final : autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& tensor) override {
    if (earlier) (*earlier)(tensor);
  }

  std::shared_ptr<void> tag;
  std::unique_ptr<PostAccumulateGradHook> earlier;
};

std::unique_ptr<autograd::PostAccumulateGradHook>& place_of_tag(const at::Tensor& tensor) {
  ParameterHook* const ours = hook_of(tensor);
  return ours != nullptr ? ours->earlier
                         : autograd::impl::materialize_autograd_meta(tensor)->post_acc_grad_hooks_;
}

// RecordFunction takes a plain function, so the listeners have to be found from anywhere.
struct Listeners {
  std::mutex mutex;
  std::list<AutogradListener*> all;
  at::CallbackHandle handle = 0;
};

Listeners& listeners() {
  static Listeners instance;
  return instance;
}

// A tensor's own pre-hooks would not do here: `register_hook` removes those that it did not add.
std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*record*/) {
  const auto node = autograd::get_current_node();
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node.get());
  if (leaf == nullptr) return nullptr;
  if (ParameterHook* const hook = hook_of(leaf->variable)) {
    hook->before();
    return nullptr;
  }
  const std::scoped_lock lock(listeners().mutex);
  for (AutogradListener* listener : listeners().all) listener->on_foreign_leaf(leaf->variable);
  return nullptr;
}

struct NodePreHook final : autograd::FunctionPreHook {
  explicit NodePreHook(std::function<void()> hook) : hook(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    hook();
    return gradients;
  }

  std::function<void()> hook;
};

}  // namespace

Scope hook_parameter(ParameterState& parameter, AutogradListener& listener) {
  auto ours = std::make_unique<ParameterHook>(parameter, listener);
  auto& place = autograd::impl::materialize_autograd_meta(parameter.tensor)->post_acc_grad_hooks_;
  ours->earlier = std::move(place);
  place = std::move(ours);
  return {nullptr, [tensor = parameter.tensor](void*) {
            if (ParameterHook* const found = hook_of(tensor)) {
              auto earlier = std::move(found->earlier);
              autograd::impl::set_post_acc_grad_hooks(tensor, std::move(earlier));
            }
          }};
}

Scope hook_backward(AutogradListener& listener) {
  Listeners& known = listeners();
  const std::scoped_lock lock(known.mutex);
  if (known.all.empty()) {
    known.handle = at::addGlobalCallback(
        at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  }
  return {nullptr, [&known, entry = known.all.insert(known.all.end(), &listener)](void*) {
            const std::scoped_lock lock(known.mutex);
            known.all.erase(entry);
            if (known.all.empty()) at::removeCallback(known.handle);
          }};
}

ParameterState* state_of(const at::Tensor& tensor) {
  const ParameterHook* const hook = hook_of(tensor);
  return hook == nullptr ? nullptr : &hook->parameter;
}

AutogradListener* listener_of(const at::Tensor& tensor) {
  const ParameterHook* const hook = hook_of(tensor);
  return hook == nullptr ? nullptr : &hook->listener;
}

void set_tag(const at::Tensor& tensor, std::shared_ptr<void> tag) {
  auto& place = place_of_tag(tensor);
  if (dynamic_cast<TagHook*>(place.get()) == nullptr) {
    auto hook = std::make_unique<TagHook>();
    hook->earlier = std::move(place);
    place = std::move(hook);
  }
  static_cast<TagHook&>(*place).tag = std::move(tag);
}

void* tag_of(const at::Tensor& tensor) {
  if (!tensor.defined() || autograd::impl::get_autograd_meta(tensor) == nullptr) return nullptr;
  const auto* const hook = dynamic_cast<TagHook*>(place_of_tag(tensor).get());
  return hook != nullptr ? hook->tag.get() : nullptr;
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

uint64_t next_node_number() { return at::sequence_number::peek(); }

at::Tensor before_backward_of(const at::Tensor& output, uint64_t first_node,
                              std::function<void()> hook) {
  if (!output.defined() || !output.requires_grad()) return output;
  // An in-place edit of a view drops the view's own nodes, and keeps those of its base.
  auto node = (output.is_view() ? output._base() : output).grad_fn();
  at::Tensor result = output;
  if (!node || node->sequence_nr() < first_node) {
    result = output.alias();
    node = result.grad_fn();
  }
  node->add_pre_hook(std::make_unique<NodePreHook>(std::move(hook)));
  return result;
}

void forbid_backward(const at::Tensor& tensor, std::string message) {
  autograd::set_history(tensor, std::make_shared<autograd::Error>(std::move(message)));
}

Scope with_own_version_counter(const at::Tensor& tensor) {
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  if (impl->is_inference()) return nullptr;
  const c10::VariableVersion shared = impl->version_counter();
  impl->set_version_counter(c10::VariableVersion(shared.current_version()));
  return {nullptr,
          [tensor, shared](void*) { tensor.unsafeGetTensorImpl()->set_version_counter(shared); }};
}

Scope with_new_accumulators(const std::vector<at::Tensor>& leaves) {
  const auto aside = std::make_shared<std::vector<autograd::AutogradMeta>>(leaves.size());
  const auto swap = [=](void* /*scope*/) {
    for (size_t index = 0; index < leaves.size(); ++index) {
      autograd::AutogradMeta& own = *autograd::impl::materialize_autograd_meta(leaves[index]);
      own.grad_accumulator_.swap((*aside)[index].grad_accumulator_);
      own.hooks_.swap((*aside)[index].hooks_);
    }
  };
  swap(nullptr);
  return {nullptr, swap};
}

Scope without_autocast_cache() {
  const bool was_enabled = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  return {nullptr, [was_enabled](void*) { at::autocast::set_autocast_cache_enabled(was_enabled); }};
}

}  // namespace lockstep::detail
