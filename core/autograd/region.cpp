#include "region.h"

#include <ATen/record_function.h>
#include <c10/util/Synchronized.h>

#include <lockstep/core/autograd/hooks.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::CppNode;
using torch::autograd::Node;
using torch::autograd::variable_list;

thread_local std::shared_ptr<const Region> entered;

/// Each thread numbers its nodes as it makes them. A run of these numbers is known by the thread
/// and by its end, and holds its first number and its region.
using Runs =
    std::map<std::pair<uint64_t, uint64_t>, std::pair<uint64_t, std::weak_ptr<const Region>>>;

// It is never destroyed, since a static object's destructor may still run a backward.
c10::Synchronized<Runs>& runs() {
  static auto* const instance = new c10::Synchronized<Runs>;
  return *instance;
}

template <Crossing kCrossing>
struct Cross : torch::autograd::Function<Cross<kCrossing>> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const LinearMap* forward, LinearMap* backward) {
    Saved<LinearMap>::put(context, std::move(*backward));
    return (*forward)(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    using enum c10::DispatchKey;
    TORCH_CHECK(!gradients[0].key_set().has_any(c10::DispatchKeySet({Batched, FuncTorchBatched})),
                "DataParallel cannot take batched gradients, as those of a vectorised Jacobian. "
                "Call the model itself for that.");
    return {Saved<LinearMap>::get(context)(gradients[0]), {}, {}};
  }
};

}  // namespace

Scope enter_region(std::shared_ptr<const Region> region) {
  return defer(
      [outer = std::exchange(entered, std::move(region)), first = at::sequence_number::peek()] {
        const std::shared_ptr<const Region> left = std::exchange(entered, outer);
        const uint64_t end = at::sequence_number::peek();
        if (!left || outer || end == first) return;
        runs().withLock([&](Runs& all) {
          // No graph that is still alive is older than so many forwards.
          constexpr size_t kMostRuns = 1 << 14;
          if (all.size() == kMostRuns) all.erase(all.begin());
          all[{at::RecordFunction::currentThreadId(), end}] = {first, left};
        });
      });
}

std::shared_ptr<const Region> current_region() {
  const auto node = entered ? nullptr : torch::autograd::get_current_node();
  return node ? region_of(*node) : entered;
}

std::shared_ptr<const Region> region_of(const Node& node) {
  return runs().withLock([&](const Runs& all) {
    const auto run = all.upper_bound({node.thread_id(), node.sequence_nr()});
    const bool holds_it = run != all.end() && run->first.first == node.thread_id() &&
                          run->second.first <= node.sequence_nr();
    return holds_it ? run->second.second.lock() : nullptr;
  });
}

at::Tensor cross(Crossing crossing, const at::Tensor& input, const LinearMap& forward,
                 LinearMap backward) {
  const LinearMap plain_forward = [&](const at::Tensor& tensor) {
    const PlainOperators plain;
    return forward(tensor);
  };
  if (!has_graph(input)) return plain_forward(input);
  using enum Crossing;
  if (crossing == inward) return Cross<inward>::apply(input, &plain_forward, &backward);
  if (crossing == outward) return Cross<outward>::apply(input, &plain_forward, &backward);
  return Cross<none>::apply(input, &plain_forward, &backward);
}

Crossing crossing_of(const Node& node) {
  using enum Crossing;
  if (typeid(node) == typeid(CppNode<Cross<inward>>)) return inward;
  return typeid(node) == typeid(CppNode<Cross<outward>>) ? outward : none;
}

}  // namespace lockstep::detail
