#pragma once

#include <functional>
#include <memory>

#include <c10/core/InferenceMode.h>

#include <lockstep/comm/process_group.h>

// Hooks into autograd's graph. LibTorch's internals change between versions, so only this file,
// `engine` and `operators` use them.
namespace lockstep::detail {

struct ParameterState;

/// What autograd tells lockstep. The calls come from inside backward, on any thread.
class AutogradListener {
 public:
  virtual ~AutogradListener() = default;

  /// A gradient, possibly an undefined one, is about to be added to the parameter's `.grad`.
  virtual void before_accumulate(ParameterState& parameter) = 0;
  virtual void after_accumulate(ParameterState& parameter) = 0;
  /// Backward has reached a leaf that is no parameter of an attached model. It must not throw.
  virtual void on_foreign_leaf(const at::Tensor& leaf) = 0;

  /// `autograd::grad` is about to compute the gradients of these parameters.
  virtual void on_grad_call(const std::vector<ParameterState*>& parameters) = 0;
  /// A backward has thrown, and these are the parameters in its graph.
  virtual void on_failure(const std::vector<ParameterState*>& parameters) = 0;
};

/// Reports this parameter to `listener` while the result lives. A post-accumulate hook that was
/// there before runs first, and is put back afterwards.
Scope hook_parameter(ParameterState& parameter, AutogradListener& listener);
/// Reports foreign leaves to `listener` while the result lives.
Scope hook_backward(AutogradListener& listener);

/// The state that `hook_parameter` tied to this tensor, or null.
ParameterState* state_of(const at::Tensor& tensor);
AutogradListener* listener_of(const at::Tensor& tensor);

/// Keeps a value with a tensor for as long as that lives. A copy of the tensor does not get it.
void set_tag(const at::Tensor& tensor, std::shared_ptr<void> tag);
/// That value, or null.
void* tag_of(const at::Tensor& tensor);

/// From inside backward: runs `callback` once the outermost backward has ended. If backward throws
/// instead, the callback is destroyed without a call.
void at_end_of_backward(std::function<void()> callback);

/// Tells one run of backward from another. It is negative outside backward.
int current_backward();

/// From inside backward: whether it adds to the `.grad` of every leaf. That is not so in
/// `autograd::grad`, or with a list of inputs.
bool backward_accumulates_everything();

/// From inside backward: whether the graph can be run again, as with `retain_graph`.
bool backward_keeps_graph();

/// The number that this thread's next autograd node will get.
uint64_t next_node_number();

/// Returns `output`, and calls `hook` when backward gets to the operators that computed it. Those
/// start at the node with the number `first_node`. The hook also fires if `output` is a view and is
/// edited in place.
at::Tensor before_backward_of(const at::Tensor& output, uint64_t first_node,
                              std::function<void()> hook);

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

}  // namespace lockstep::detail
