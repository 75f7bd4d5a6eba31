#include "engine.h"

#include <unordered_set>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <lockstep/core/backward/autograd.h>

namespace lockstep::detail {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::GraphTask;
using torch::autograd::Node;
using torch::autograd::variable_list;

struct PackedTensor final : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& tensor) override {
    unpack = active_saved_tensor_hooks()->pack(tensor);
  }
  at::Tensor call_unpack_hook() override { return unpack(); }

  Unpack unpack;
};

// The attached parameters that these edges lead to, by their listeners.
std::map<AutogradListener*, std::vector<ParameterState*>> parameters_at(edge_list edges,
                                                                        bool follow) {
  std::map<AutogradListener*, std::vector<ParameterState*>> found;
  std::unordered_set<const Node*> seen{nullptr};
  while (!edges.empty()) {
    const Node* const node = edges.back().function.get();
    edges.pop_back();
    if (!seen.insert(node).second) continue;
    if (follow) edges.insert(edges.end(), node->next_edges().begin(), node->next_edges().end());
    const auto* const leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    if (leaf == nullptr || state_of(leaf->variable) == nullptr) continue;
    found[listener_of(leaf->variable)].push_back(state_of(leaf->variable));
  }
  return found;
}

// The leaves that these edges lead to. Nodes whose name has `barrier`, if any, are not crossed, and
// their edges are added to `beyond`.
std::unordered_set<const Node*> leaves_at(edge_list edges, std::string_view barrier,
                                          edge_list& beyond) {
  std::unordered_set<const Node*> seen{nullptr};
  std::unordered_set<const Node*> leaves;
  while (!edges.empty()) {
    const Node* const node = edges.back().function.get();
    edges.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty()) leaves.insert(node);
    const bool is_barrier = !barrier.empty() && node->name().find(barrier) != std::string::npos;
    edge_list& list = is_barrier ? beyond : edges;
    list.insert(list.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return leaves;
}

/// Those of the outermost backward that is running. A GPU's ends on another thread than it began
/// on.
struct Roots {
  std::mutex mutex;
  edge_list edges;
};

Roots& current_roots() {
  static auto* const roots = new Roots;
  return *roots;
}

Scope remember_roots(const edge_list& roots) {
  const auto set = [](edge_list edges) {
    const std::scoped_lock lock(current_roots().mutex);
    current_roots().edges.swap(edges);
  };
  set(roots);
  return {nullptr, [set](void*) { set({}); }};
}

class ForwardingEngine final : public Engine {
 public:
  std::atomic<Engine*> next = nullptr;

  variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                        bool create_graph, bool accumulate_grad,
                        const edge_list& outputs) override {
    // A GPU's backward runs on another thread, which has no hooks. The CPU's must not have any
    // either, or a recomputation could save other tensors than the first run did.
    const Scope unhooked(nullptr, [hooks = std::exchange(active_saved_tensor_hooks(), nullptr)](
                                      void*) { active_saved_tensor_hooks() = hooks; });
    const bool outermost = current_backward() < 0;
    if (outermost && !accumulate_grad) {
      for (const auto& [listener, parameters] : parameters_at(outputs, /*follow=*/false)) {
        listener->on_grad_call(parameters);
      }
    }
    const Scope remembered = outermost && accumulate_grad ? remember_roots(roots) : nullptr;
    try {
      return next.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                  outputs);
    } catch (...) {
      if (!outermost || !accumulate_grad) throw;
      for (const auto& [listener, parameters] : parameters_at(roots, /*follow=*/true)) {
        listener->on_failure(parameters);
      }
      throw;
    }
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (active_saved_tensor_hooks() != nullptr) return std::make_unique<PackedTensor>();
    return next.load()->get_default_saved_variable_hooks();
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<GraphTask>& task, std::shared_ptr<Node> root,
      torch::autograd::InputBuffer&& inputs) override {
    return next.load()->execute_with_graph_task(task, std::move(root), std::move(inputs));
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return next.load()->make_anomaly_metadata();
  }
};

// It is never destroyed, since a static object's destructor may still run a backward.
ForwardingEngine& forwarding_engine() {
  static auto* const engine = new ForwardingEngine;
  return *engine;
}

}  // namespace

void install_engine() {
  Engine& current = Engine::get_default_engine();
  if (&current == &forwarding_engine()) return;
  forwarding_engine().next = &current;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return forwarding_engine(); });
}

bool backward_also_goes_around(std::string_view node_name) {
  edge_list roots;
  {
    const std::scoped_lock lock(current_roots().mutex);
    roots = current_roots().edges;
  }
  edge_list beyond;
  const auto around = leaves_at(std::move(roots), node_name, beyond);
  while (!beyond.empty()) {
    const auto through = leaves_at(std::exchange(beyond, {}), node_name, beyond);
    if (std::ranges::any_of(through, [&](auto* leaf) { return around.contains(leaf); }))
      return true;
  }
  return false;
}

std::optional<variable_list> gradients_of_all_leaves(const at::Tensor& output,
                                                     const at::Tensor& of_output,
                                                     const variable_list& leaves) {
  const edge_list roots{torch::autograd::impl::gradient_edge(output)};
  edge_list wanted;
  edge_list beyond;
  auto unlisted = leaves_at(roots, /*barrier=*/{}, beyond);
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

const SavedTensorHooks*& active_saved_tensor_hooks() {
  thread_local const SavedTensorHooks* hooks = nullptr;
  return hooks;
}

}  // namespace lockstep::detail
