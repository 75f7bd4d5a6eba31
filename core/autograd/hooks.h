#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/comm/process_group.h>

// Hooks into autograd's graph. LibTorch's internals change between versions, so only this folder
// uses them.
namespace lockstep::detail {

/// `params/` defines it. This folder only hands pointers to it back.
struct Parameter;

struct Graph;

/// It is a `shared_ptr` or an `intrusive_ptr`, by LibTorch's version.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::derived_from<Node, c10::intrusive_ptr_target>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

/// What autograd tells lockstep.
class AutogradListener {
 public:
  /// One of the tensors that `autograd::grad` is asked about.
  struct Wanted {
    at::TensorOptions options;
    std::vector<int64_t> sizes;
    /// It is null unless the tensor belongs to an attached model.
    Parameter* parameter;
    /// These are `Graph::is_partial`, `Graph::is_split` and `Graph::bypasses`.
    bool is_partial;
    bool is_split;
    bool is_bypassed;
  };

  virtual ~AutogradListener() = default;

  /// Runs an outermost backward, through `run`. That multiplies the gradients of the roots by its
  /// argument, and if that is 0 it leaves them undefined.
  virtual void run_backward(const Graph& graph, const std::function<void(double)>& run) = 0;
  /// The same for `autograd::grad`, whose results it may change.
  virtual std::vector<at::Tensor> run_grad(const Graph& graph, const std::vector<Wanted>& wanted,
                                           const std::function<std::vector<at::Tensor>()>& run) = 0;

  /// A gradient, possibly an undefined one, is about to be added to the parameter's `.grad`. These
  /// two calls come from inside backward, on any thread.
  virtual void before_accumulate(Parameter& parameter) = 0;
  virtual void after_accumulate(Parameter& parameter) = 0;
};

/// Reports this parameter to `listener` while the result lives. Meanwhile the user's
/// post-accumulate hook runs only through `run_post_accumulate_hook`.
Scope hook_parameter(const at::Tensor& tensor, Parameter& parameter, AutogradListener& listener);
/// While the result lives, `listener` also runs this thread's backwards that show no parameter.
Scope hook_backward(AutogradListener& listener);
/// The latest such listener of this thread, or null.
AutogradListener* listener_of_this_thread();

/// What `hook_parameter` was given for a tensor. Both are null for any other tensor.
struct Hooked {
  Parameter* parameter = nullptr;
  AutogradListener* listener = nullptr;
};
Hooked find_hooked(const at::Tensor& tensor);
inline Parameter* find_parameter(const at::Tensor& tensor) { return find_hooked(tensor).parameter; }

/// Inserts a hook that edits gradients into a list of autograd's, for as long as the result lives.
Scope insert_hook(std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>& hooks,
                  size_t position, std::function<void(std::vector<at::Tensor>&)> edit);

/// Whether the user has called `register_hook` on this leaf.
bool has_gradient_hooks(const at::Tensor& leaf);
/// While the result lives, autograd runs none of those hooks. It multiplies the leaf's gradients by
/// `factor` instead, and drops them if that is 0.
Scope hold_gradient_hooks(const at::Tensor& leaf, double factor);
/// Runs those hooks on a gradient, whether they are being held or not.
at::Tensor run_gradient_hooks(const at::Tensor& leaf, const at::Tensor& gradient);
void run_post_accumulate_hook(const at::Tensor& leaf);

/// Whether autograd records an operator on this tensor.
inline bool has_graph(const at::Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

/// Keeps a value with a tensor for as long as that lives. A copy of the tensor does not get it.
void set_tag(const at::Tensor& tensor, std::shared_ptr<void> tag);
/// That value, or null.
std::shared_ptr<void> tag_of(const at::Tensor& tensor);

/// Lets a custom function keep any object in its node, for backward.
template <class T>
struct Saved final : torch::CustomClassHolder {
  explicit Saved(T value) : value(std::move(value)) {}

  static void put(torch::autograd::AutogradContext* context, T value) {
    context->saved_data["object"] =
        c10::IValue::make_capsule(c10::make_intrusive<Saved>(std::move(value)));
  }
  static T& get(torch::autograd::AutogradContext* context) {
    return static_cast<Saved&>(*context->saved_data["object"].toCapsule()).value;
  }

  T value;
};

/// From inside backward: runs `callback` once the outermost backward has ended. If backward throws
/// instead, the callback is destroyed without a call.
void at_end_of_backward(std::function<void()> callback);

/// A number that tells one run of backward from another. It is negative outside backward.
int current_backward();

/// From inside backward: whether it adds to the `.grad` of every leaf. That is not so in
/// `autograd::grad`, or with a list of inputs.
bool backward_accumulates_everything();

/// From inside backward: whether the graph can be run again, as with `retain_graph`.
bool backward_keeps_graph();

/// Returns the outputs of `forward`, and calls `hook` whenever backward gets to one of them. The
/// hook also fires if an output is a view and is edited in place.
std::vector<at::Tensor> before_backward_of(const std::function<std::vector<at::Tensor>()>& forward,
                                           const std::function<void()>& hook);

/// Gives `tensor` a graph whose backward throws `message`.
void forbid_backward(const at::Tensor& tensor, std::string message);

/// While the result lives, edits of `tensor` do not count as changes of the tensors that autograd
/// has saved.
Scope with_own_version_counter(const at::Tensor& tensor);

/// While the result lives, these leaves have none of the user's hooks, and new graphs end in new
/// nodes for them. A node that an earlier graph has kept alive belongs to that graph's stream.
Scope with_new_accumulators(const std::vector<at::Tensor>& leaves);

/// While it lives, this thread's operators record no graph and are not autocast, whatever modes the
/// user has set. lockstep's own work on gradients and weights runs under it.
class PlainOperators {
  c10::InferenceMode normal_tensors_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

/// While the result lives, autocast keeps no casts of weights for later.
Scope without_autocast_cache();
/// The dtype in which autocast computes on that kind of device, or kFloat if it is off.
at::ScalarType autocast_dtype(c10::DeviceType type);
/// How many `Autocast` objects this process has made.
uint64_t autocasts_begun();

}  // namespace lockstep::detail
