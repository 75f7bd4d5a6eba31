#include "graph.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <lockstep/core/autograd/region.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::Node;
using torch::autograd::variable_list;

bool is_in_split_region(const Node& node) {
  const auto region = region_of(node);
  return region && region->is_split;
}

// `Node::name` would be too slow, since it demangles the name of a custom function.
bool is_users_function(const Node& node) {
  const std::string_view type = typeid(node).name();
  const auto has = [&](std::string_view part) { return type.find(part) != std::string_view::npos; };
  return has("PyNode") || (has("CppNode") && !has("lockstep"));
}

}  // namespace

std::vector<int64_t> shape_at(const Edge& edge) {
  const auto& metadata = edge.function->input_metadata(edge.input_nr);
  if (metadata.is_cpp_nested_tensor()) return {};
  return C10_AS_INTARRAYREF_SLOW(metadata.shape_as_dim_vector()).vec();
}

Graph::Graph(const torch::autograd::edge_list& roots) {
  std::vector<std::pair<Node*, Side>> unvisited;
  for (const Edge& root : roots) {
    unvisited.emplace_back(root.function.get(), outside);
    shapes_of_roots.push_back(shape_at(root));
  }
  while (!unvisited.empty()) {
    auto [node, side] = unvisited.back();
    unvisited.pop_back();
    if (node == nullptr || std::exchange(reached_[node][side], true)) continue;
    if (typeid(*node) == typeid(AccumulateGrad)) {
      const at::Tensor& leaf = static_cast<AccumulateGrad*>(node)->variable;
      if (const Hooked hooked = find_hooked(leaf); hooked.listener != nullptr) {
        parameters.push_back(hooked);
      } else {
        foreign_leaves.push_back({leaf, side != outside});
        watched_.push_back(node);
      }
      continue;
    }
    const bool has_hooks = !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty();
    if (has_hooks) watched_.push_back(node);
    runs_users_code |= has_hooks || is_users_function(*node);
    if (side != in_forward && is_in_split_region(*node)) {
      leaks |= side == outside;
      side = in_forward;
    }
    const Crossing crossing = crossing_of(*node);
    captures |= side == in_forward && crossing == Crossing::outward;
    if (crossing != Crossing::none) side = crossing == Crossing::outward ? inside : outside;
    has_inside |= side == inside;
    for (const Edge& next : node->next_edges()) unvisited.emplace_back(next.function.get(), side);
  }
  for (const Leaf& leaf : foreign_leaves) runs_users_code |= has_gradient_hooks(leaf.tensor);
  bypasses_hook = std::ranges::any_of(watched_, [&](const Node* node) { return bypasses(*node); });
}

bool Graph::bypasses(const Node& node) const {
  return crossing_of(node) == Crossing::outward &&
         std::ranges::any_of(reached_, [&](const auto& entry) {
           const Node* const other = entry.first;
           return is_inside(other) && other != &node &&
                  std::ranges::count(other->next_edges(), node.next_edge(0)) > 0;
         });
}

bool Graph::is_inside(const Node* node) const {
  const auto found = reached_.find(node);
  return found != reached_.end() && (found->second[inside] || found->second[in_forward]);
}

bool Graph::is_partial(const Edge& edge) const {
  return is_inside(edge.function.get()) && !is_split(edge);
}

bool Graph::is_split(const Edge& edge) { return is_in_split_region(*edge.function); }

// A hook on the loss itself gets a zero too, but that must not go on, since it would turn NaN in a
// mean over nothing.
Scope Graph::fill_in_zeros() const {
  auto scopes = std::make_shared<std::vector<Scope>>();
  for (Node* node : watched_) {
    const auto filled = std::make_shared<std::vector<size_t>>();
    auto& hooks = node->tensor_pre_hooks();
    scopes->push_back(insert_hook(hooks, 0, [node, filled](variable_list& gradients) {
      for (size_t index = 0; index < gradients.size(); ++index) {
        if (gradients[index].defined() || node->input_metadata(index).was_default_constructed())
          continue;
        gradients[index] = node->input_metadata(index).zeros_like();
        if (gradients[index].dim() == 0 && node->num_outputs() > 0) filled->push_back(index);
      }
    }));
    scopes->push_back(insert_hook(hooks, hooks.size(), [filled](variable_list& gradients) {
      for (const size_t index : *filled) gradients[index].reset();
    }));
  }
  return scopes;
}

}  // namespace lockstep::detail
