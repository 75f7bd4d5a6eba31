#include "engine.h"

#include <unordered_set>

#include <c10/util/Synchronized.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace lockstep::detail {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::GraphTask;
using torch::autograd::Node;
using torch::autograd::variable_list;

thread_local const SavedTensorHooks* active_hooks = nullptr;

struct PackedTensor final : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& tensor) override { unpack = active_hooks->pack(tensor); }
  at::Tensor call_unpack_hook() override { return unpack(); }

  Unpack unpack;
};

using Nodes = std::unordered_set<const Node*>;

// The leaves that these edges lead to. Nodes whose name contains `barrier`, if that is given, are
// not crossed, and their edges are added to `beyond`.
Nodes leaves_at(edge_list edges, std::string_view barrier = {}, edge_list* beyond = nullptr) {
  Nodes seen{nullptr};
  Nodes leaves;
  while (!edges.empty()) {
    const Node* const node = edges.back().function.get();
    edges.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty()) leaves.insert(node);
    const bool is_barrier = !barrier.empty() && node->name().find(barrier) != std::string::npos;
    edge_list& list = is_barrier ? *beyond : edges;
    list.insert(list.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return leaves;
}

// The attached parameters among these nodes, by their listeners.
std::map<AutogradListener*, std::vector<Parameter*>> parameters_among(const Nodes& nodes) {
  std::map<AutogradListener*, std::vector<Parameter*>> found;
  for (const Node* node : nodes) {
    const auto* const leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    const Hooked hooked = leaf != nullptr ? find_hooked(leaf->variable) : Hooked();
    if (hooked.listener != nullptr) found[hooked.listener].push_back(hooked.parameter);
  }
  return found;
}

class ForwardingEngine final : public Engine {
 public:
  std::atomic<Engine*> next = nullptr;
  /// The roots of the outermost backward that is running. On a GPU, another thread reads them.
  c10::Synchronized<edge_list> current_roots;

  variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                        bool create_graph, bool accumulate_grad,
                        const edge_list& outputs) override {
    // A GPU's backward runs on another thread, which has no hooks. The CPU's must not have any
    // either, or a recomputation could save other tensors than the first run did.
    const Scope unhooked =
        defer([hooks = std::exchange(active_hooks, {})] { active_hooks = hooks; });
    const auto pass_on = [&] {
      return next.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                  outputs);
    };
    if (current_backward() >= 0) return pass_on();
    if (!accumulate_grad) {
      Nodes wanted;
      for (const auto& edge : outputs) wanted.insert(edge.function.get());
      for (const auto& [listener, found] : parameters_among(wanted)) listener->on_grad_call(found);
      return pass_on();
    }
    current_roots.withLock([&](edge_list& edges) { edges = roots; });
    const Scope forget = defer(
        [this] { current_roots.withLock([](auto& edges) { return std::exchange(edges, {}); }); });
    try {
      return pass_on();
    } catch (...) {
      for (const auto& [listener, found] : parameters_among(leaves_at(roots)))
        listener->on_failure(found);
      throw;
    }
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (active_hooks != nullptr) return std::make_unique<PackedTensor>();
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
  const edge_list roots =
      forwarding_engine().current_roots.withLock([](auto& edges) { return edges; });
  edge_list beyond;
  const auto around = leaves_at(roots, node_name, &beyond);
  while (!beyond.empty()) {
    const auto through = leaves_at(std::exchange(beyond, {}), node_name, &beyond);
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
  if (active_hooks != nullptr) return *active_hooks;
  const auto keep = [](const at::Tensor& tensor) -> Unpack {
    // Without its graph, or an output would keep its own node alive.
    return [version = SavedVersion(tensor), data = tensor.tensor_data()] {
      version.check();
      return data;
    };
  };
  return {.pack = keep, .hold = keep, .prepare_replay = [] {
            return [](const std::function<void()>& work) { work(); };
          }};
}

Scope use_saved_tensor_hooks(SavedTensorHooks hooks) {
  install_engine();
  auto owned = std::make_shared<const SavedTensorHooks>(std::move(hooks));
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
