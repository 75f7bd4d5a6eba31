#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <lockstep/simulator/machine/memory.h>

namespace lockstep::simulator {
namespace {

bool is_list_of_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

}  // namespace

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& each :
       is_list_of_tensors(value) ? value.toListRef() : c10::ArrayRef(value)) {
    if (each.isTensor() && each.toTensor().defined()) tensors.push_back(each.toTensor());
  }
  return tensors;
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!is_list_of_tensors(value)) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), replace));
  }
  return list;
}

Access access_to(const at::Tensor& tensor, bool writes) {
  if (tensor.numel() == 0) return {nullptr, 0, writes};
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> by_stride;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    by_stride.emplace_back(tensor.strides()[dim], tensor.sizes()[dim]);
  }
  std::ranges::sort(by_stride);
  Access access{tensor.const_data_ptr(), tensor.itemsize(), writes};
  for (const auto& [stride, size] : by_stride) access.repeat(size, stride * tensor.itemsize());
  return access;
}

at::Tensor host_view(const at::Tensor& tensor) {
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  void* const data = on_host(const_cast<void*>(tensor.const_data_ptr()));
  // Resizable, for an `out` argument whose size only the CPU operator finds.
  c10::Storage storage({}, bytes, {data, at::kCPU}, c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void clear(const Access& access) {
  if (access.run_bytes == 0) return;
  if (access.dimensions.empty()) return clear(const_cast<void*>(access.address), access.run_bytes);
  Access inner = access;
  inner.dimensions.pop_back();
  for (size_t index = 0; index < access.dimensions.back().size; ++index) {
    inner.address =
        static_cast<const char*>(access.address) + (index * access.dimensions.back().stride);
    clear(inner);
  }
}

}  // namespace lockstep::simulator
