#include "foreign_leaves.h"

#include <bit>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/core/tensors/across_ranks.h>

namespace lockstep::detail {

bool ForeignLeaves::add(const Graph& graph) {
  std::erase_if(entries_, [](const auto& entry) { return entry.second.leaf.expired(); });
  bool has_new = false;
  for (const auto& [leaf, is_inside] : graph.foreign_leaves) {
    has_new |= entries_
                   .try_emplace(leaf.unsafeGetTensorImpl(),
                                Entry{WeakTensor(leaf.getIntrusivePtr()), leaf.sizes().vec()})
                   .second;
  }
  return has_new;
}

// LibTorch's SGD writes through `.data()`, so only the values show a step. Reading them makes the
// host wait for a GPU, so there a new leaf is passed over, and it is done ever more rarely.
void ForeignLeaves::refuse_trained(const std::vector<at::Tensor>& leaves, int64_t batch) {
  constexpr uint64_t kFirstBatches = 8;
  std::vector<Entry*> due;
  std::vector<at::Tensor> values;
  for (const at::Tensor& leaf : leaves) {
    Entry& entry = entries_.at(leaf.unsafeGetTensorImpl());
    if (std::exchange(entry.latest_batch, batch) == batch && batch != 0) continue;
    const uint64_t batches = ++entry.batches;
    if ((batches == 1 && !leaf.is_cpu()) ||
        (batches > kFirstBatches && !std::has_single_bit(batches)))
      continue;
    due.push_back(&entry);
    values.push_back(dense_parts_of(leaf).back());
  }
  const PlainOperators plain;
  const std::vector<uint64_t> now = checksums(values);
  for (size_t index = 0; index < due.size(); ++index) {
    if (std::exchange(due[index]->checksum, now[index]).value_or(now[index]) == now[index])
      continue;
    throw std::invalid_argument(fmt::format(
        "a tensor of shape {} is being trained, but it is not registered in any attached model, so "
        "its gradient is not reduced. If it is a weight, pass it to register_parameter, or its "
        "module to register_module. If it is a teacher's, freeze it. If it is an input, make it "
        "anew for each backward, as x.detach().requires_grad_() does.",
        due[index]->sizes));
  }
}

void ForeignLeaves::mark_weighed(const Graph& graph) {
  for (const Graph::Leaf& leaf : graph.foreign_leaves)
    entries_.at(leaf.tensor.unsafeGetTensorImpl()).is_weighed = true;
}

// The rows may go on in chunks, so their number does not count. A leaf that has come back is a
// weight, and a root of one element is a loss.
bool ForeignLeaves::is_continued_by(const Graph& graph) const {
  return std::ranges::any_of(graph.shapes_of_roots, [&](at::IntArrayRef root) {
    return c10::multiply_integers(root) != 1 &&
           std::ranges::any_of(std::views::values(entries_), [&](const Entry& each) {
             const at::IntArrayRef leaf = each.sizes;
             return each.is_weighed && each.batches <= 1 && leaf.size() == root.size() &&
                    (root.size() == 1 ? leaf == root : leaf.slice(1) == root.slice(1));
           });
  });
}

}  // namespace lockstep::detail
