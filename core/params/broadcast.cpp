#include "broadcast.h"

#include <lockstep/core/params/storage.h>

namespace lockstep::detail {
namespace {

constexpr size_t kCoalescedBytes = size_t{4} << 20;

void broadcast_as_one(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                      const CallInfo& info) {
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(tensor.reshape(-1));
  const bool in_place = tensors.size() == 1 && tensors[0].is_contiguous();
  const at::Tensor all = in_place ? tensors[0] : at::cat(flat);
  communicator.run({Collective::Kind::broadcast, all, all, {}, root}, info);
  if (in_place || communicator.rank() == root) return;
  int64_t offset = 0;
  for (size_t index = 0; index < tensors.size(); offset += tensors[index++].numel()) {
    flat[index] = all.narrow(0, offset, tensors[index].numel()).view(tensors[index].sizes());
  }
  at::_foreach_copy_(tensors, flat);
}

}  // namespace

std::vector<at::Tensor> dense_parts_of(const at::Tensor& tensor) {
  const at::Tensor data = tensor.variable_data();
  std::vector<at::Tensor> parts;
  switch (data.layout()) {
    case at::kSparse:
      parts = {data._indices(), data._values()};
      break;
    case at::kSparseCsr:
    case at::kSparseBsr:
      parts = {data.crow_indices(), data.col_indices(), data.values()};
      break;
    case at::kSparseCsc:
    case at::kSparseBsc:
      parts = {data.ccol_indices(), data.row_indices(), data.values()};
      break;
    default:
      return {collapse_like(data, data)};
  }
  for (at::Tensor& part : parts) part = collapse_like(part, part).variable_data();
  return parts;
}

void broadcast_tensors(Communicator& communicator, const std::vector<at::Tensor>& tensors, int root,
                       const CallInfo& info) {
  if (communicator.size() == 1) return;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, size_t>> waiting;
  for (const at::Tensor& tensor : tensors) {
    for (at::Tensor& part : dense_parts_of(tensor)) {
      auto& [batch, bytes] = waiting[part.scalar_type()];
      if (!batch.empty() && bytes + part.nbytes() > kCoalescedBytes) {
        broadcast_as_one(communicator, std::exchange(batch, {}), root, info);
        bytes = 0;
      }
      bytes += part.nbytes();
      batch.push_back(std::move(part));
    }
  }
  for (const auto& [dtype, rest] : waiting) broadcast_as_one(communicator, rest.first, root, info);
}

}  // namespace lockstep::detail
