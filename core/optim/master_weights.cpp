#include "master_weights.h"

namespace lockstep::detail {
namespace {

// Smaller tensors are joined up to this size, so that they do not each cost several kernels.
constexpr int64_t kJoinedElements = int64_t{1} << 20;

void take_edits_of(const at::Tensor& master, const at::Tensor& weights) {
  at::Tensor result = master;
  at::where_out(result, master.to(weights.scalar_type()) == weights, master, weights);
}

}  // namespace

void MasterWeights::add(const at::Tensor& master, const at::Tensor& weights) {
  masters_.push_back(master);
  weights_.push_back(weights);
}

void MasterWeights::take_edits() const {
  for (size_t first = 0, end = 1; first < masters_.size(); first = end++) {
    int64_t elements = masters_[first].numel();
    while (end < masters_.size() && weights_[end].dtype() == weights_[first].dtype() &&
           elements + masters_[end].numel() <= kJoinedElements) {
      elements += masters_[end++].numel();
    }
    if (end - first == 1) {
      take_edits_of(masters_[first], weights_[first]);
      continue;
    }
    const at::TensorList masters = at::TensorList(masters_).slice(first, end - first);
    const at::Tensor joined = at::cat(masters);
    take_edits_of(joined, at::cat(at::TensorList(weights_).slice(first, end - first)));
    at::_foreach_copy_(masters, at::unflatten_dense_tensors(joined, masters));
  }
}

void MasterWeights::round_into_weights() const {
  if (!masters_.empty()) at::_foreach_copy_(weights_, masters_);
}

}  // namespace lockstep::detail
