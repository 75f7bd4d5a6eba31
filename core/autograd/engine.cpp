#include "engine.h"

#include <unordered_set>

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

#include <lockstep/core/autograd/graph.h>

namespace lockstep::detail {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::GraphTask;
using torch::autograd::Node;
using torch::autograd::variable_list;

// How many of Python's `saved_tensors_hooks` are in force on this thread.
size_t hosts_depth() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

struct ActiveHooks : SavedTensorHooks {
  size_t hosts_depth_at_start = hosts_depth();
};
thread_local const ActiveHooks* active_hooks = nullptr;

Unpack keep(const at::Tensor& tensor) {
  // Without its graph, or an output would keep its own node alive.
  return [version = SavedVersion(tensor), data = tensor.tensor_data()] {
    version.check();
    return data;
  };
}

Unpack pack_with_hosts_hooks(const at::Tensor& tensor);

struct PackedTensor final : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& tensor) override {
    if (hosts_depth() <= active_hooks->hosts_depth_at_start) {
      unpack = active_hooks->pack(tensor);
      return;
    }
    // The host's hooks are the inner ones, and may run that part of forward again as they unpack.
    unpack = [replay = active_hooks->prepare_replay(), inner = pack_with_hosts_hooks(tensor)] {
      at::Tensor unpacked;
      replay([&] { unpacked = inner(); });
      return unpacked;
    };
  }
  at::Tensor call_unpack_hook() override { return unpack(); }

  Unpack unpack;
};

using Nodes = std::unordered_set<const Node*>;

Nodes leaves_at(edge_list edges) {
  Nodes seen{nullptr};
  Nodes leaves;
  while (!edges.empty()) {
    const Node* const node = edges.back().function.get();
    edges.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty()) leaves.insert(node);
    edges.insert(edges.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return leaves;
}

AutogradListener::Wanted describe_wanted(const Graph& graph, const torch::autograd::Edge& edge) {
  // A tensor that never had a graph gets a node without inputs.
  if (edge.function->num_inputs() == 0) return {};
  const auto* const leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
  return {edge.function->input_metadata(edge.input_nr).options(),
          shape_at(edge),
          leaf != nullptr ? find_parameter(leaf->variable) : nullptr,
          graph.is_partial(edge),
          Graph::is_split(edge),
          graph.bypasses(*edge.function)};
}

// Later versions of LibTorch give `execute` more arguments.
template <class Execute>
class Forwarding;
using ForwardingEngine = Forwarding<decltype(&Engine::execute)>;

template <class... More>
class Forwarding<variable_list (Engine::*)(const edge_list&, const variable_list&, bool, bool, bool,
                                           const edge_list&, More...)>
    final : public Engine {
 public:
  std::atomic<Engine*> next = nullptr;

  variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                        bool create_graph, bool accumulate_grad, const edge_list& outputs,
                        More... more) override {
    // A GPU's backward runs on another thread, which has no hooks. The CPU's must not have any
    // either, or a recomputation could save other tensors than the first run did.
    const Scope unhooked =
        defer([hooks = std::exchange(active_hooks, {})] { active_hooks = hooks; });
    const auto pass_on = [&](const edge_list& edges, const variable_list& gradients) {
      return next.load()->execute(edges, gradients, keep_graph, create_graph, accumulate_grad,
                                  outputs, more...);
    };
    if (current_backward() >= 0) return pass_on(roots, inputs);
    const Graph graph(roots);
    AutogradListener* const listener =
        graph.parameters.empty() ? listener_of_this_thread() : graph.parameters[0].listener;
    if (listener == nullptr) return pass_on(roots, inputs);
    if (!accumulate_grad) {
      std::vector<AutogradListener::Wanted> wanted;
      for (const auto& edge : outputs) wanted.push_back(describe_wanted(graph, edge));
      return listener->run_grad(graph, wanted, [&] { return pass_on(roots, inputs); });
    }
    listener->run_backward(graph, [&](double factor) {
      if (factor == 0) {
        const auto drop = make_node<torch::autograd::UndefinedGradBackward>(edge_list(roots));
        edge_list before;
        for (const at::Tensor& input : inputs)
          before.emplace_back(drop, drop->add_input_metadata(input));
        const Scope zeros = graph.fill_in_zeros();
        pass_on(before, inputs);
        return;
      }
      variable_list gradients = inputs;
      for (at::Tensor& gradient : gradients) {
        if (factor != 1 && gradient.defined()) gradient = gradient * factor;
      }
      pass_on(roots, gradients);
    });
    return {};
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (active_hooks != nullptr) return std::make_unique<PackedTensor>();
    return next.load()->get_default_saved_variable_hooks();
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<GraphTask>& task, NodePointer root,
      torch::autograd::InputBuffer&& inputs) override {
    return next.load()->execute_with_graph_task(task, std::move(root), std::move(inputs));
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return next.load()->make_anomaly_metadata();
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<torch::autograd::NodeCreationHook>> get_node_creation_hooks()
      override {
    return next.load()->get_node_creation_hooks();
  }
#endif
};

// It is never destroyed, since a static object's destructor may still run a backward.
ForwardingEngine& forwarding_engine() {
  static auto* const engine = new ForwardingEngine;
  return *engine;
}

Unpack pack_with_hosts_hooks(const at::Tensor& tensor) {
  const std::shared_ptr hooks = forwarding_engine().next.load()->get_default_saved_variable_hooks();
  if (!hooks) return keep(tensor);
  hooks->call_pack_hook(tensor);
  return [hooks] { return hooks->call_unpack_hook(); };
}

}  // namespace

void install_engine() {
  Engine& current = Engine::get_default_engine();
  if (&current == &forwarding_engine()) return;
  forwarding_engine().next = &current;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return forwarding_engine(); });
}

std::optional<variable_list> gradients_of_all_leaves(const at::Tensor& output,
                                                     const at::Tensor& of_output,
                                                     const variable_list& leaves) {
  const edge_list roots{torch::autograd::impl::gradient_edge(output)};
  edge_list wanted;
  Nodes unlisted = leaves_at(roots);
  for (const at::Tensor& leaf : leaves) {
    if (!leaf.requires_grad()) continue;
    unlisted.erase(wanted.emplace_back(torch::autograd::impl::gradient_edge(leaf)).function.get());
  }
  if (!unlisted.empty()) return {};
  install_engine();
  const variable_list found = forwarding_engine().next.load()->execute(
      roots, {of_output}, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/false,
      wanted);
  variable_list gradients;
  auto next = found.begin();
  for (const at::Tensor& leaf : leaves)
    gradients.push_back(leaf.requires_grad() ? *next++ : at::Tensor());
  return gradients;
}

SavedTensorHooks current_saved_tensor_hooks() {
  if (active_hooks != nullptr) return static_cast<const SavedTensorHooks&>(*active_hooks);
  return {.pack = pack_with_hosts_hooks, .hold = keep, .prepare_replay = [] {
            return [](const std::function<void()>& work) { work(); };
          }};
}

Scope use_saved_tensor_hooks(SavedTensorHooks hooks) {
  install_engine();
  auto owned = std::make_shared<const ActiveHooks>(ActiveHooks{std::move(hooks)});
  return defer([owned, outer = std::exchange(active_hooks, owned.get())] { active_hooks = outer; });
}

SavedVersion::SavedVersion(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()) {
  if (counter_.enabled()) version_ = counter_.current_version();
}

bool SavedVersion::is_current() const {
  return !counter_.enabled() || counter_.current_version() == version_;
}

void SavedVersion::check() const {
  TORCH_CHECK(is_current(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: it is at version ",
              counter_.current_version(), "; expected version ", version_, " instead.");
}

}  // namespace lockstep::detail
