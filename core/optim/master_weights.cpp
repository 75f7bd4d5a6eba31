#include "master_weights.h"

namespace lockstep::detail {
namespace {

// Smaller tensors are joined up to this size, so that they do not each cost several kernels.
constexpr int64_t kJoinedElements = int64_t{1} << 20;

void take_edits_of(const at::Tensor& master, const at::Tensor& weights) {
  at::Tensor result = master;
  at::where_out(result, master.to(weights.scalar_type()) == weights, master, weights);
}

void take_edits_of_all(at::TensorList masters, at::TensorList weights) {
  for (size_t first = 0, end = 1; first < masters.size(); first = end++) {
    int64_t elements = masters[first].numel();
    while (end < masters.size() && elements + masters[end].numel() <= kJoinedElements)
      elements += masters[end++].numel();
    if (end - first == 1) {
      take_edits_of(masters[first], weights[first]);
      continue;
    }
    const at::TensorList some = masters.slice(first, end - first);
    const at::Tensor joined = at::cat(some);
    take_edits_of(joined, at::cat(weights.slice(first, end - first)));
    at::_foreach_copy_(some, at::unflatten_dense_tensors(joined, some));
  }
}

}  // namespace

void widen_all(std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> narrow;
  std::vector<at::Tensor> wide;
  for (at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.itemsize() != 2) continue;
    narrow.push_back(tensor);
    tensor = wide.emplace_back(at::empty_like(tensor, at::kFloat));
  }
  if (!narrow.empty()) at::_foreach_copy_(wide, narrow);
}

void MasterWeights::add(const at::Tensor& master, const at::Tensor& weights) {
  Lists& lists = by_dtype_[weights.scalar_type()];
  lists.masters.push_back(master);
  lists.weights.push_back(weights);
}

void MasterWeights::take_edits() const {
  for (const auto& [dtype, lists] : by_dtype_) take_edits_of_all(lists.masters, lists.weights);
}

void MasterWeights::round_into_weights() const {
  for (const auto& [dtype, lists] : by_dtype_) at::_foreach_copy_(lists.weights, lists.masters);
}

}  // namespace lockstep::detail
