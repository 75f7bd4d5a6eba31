#include "storage.h"

#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <lockstep/comm/frontend.h>

namespace lockstep::detail {

at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes,
                     at::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKey key = c10::computeDispatchKey(dtype, at::kStrided, storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

bool same_storage(const at::Tensor& one, const at::Tensor& other) {
  return one.has_storage() && other.has_storage() &&
         one.storage().unsafeGetStorageImpl() == other.storage().unsafeGetStorageImpl();
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

at::Tensor memory_of(const at::Tensor& dense) {
  const int64_t parts = dense.is_complex() ? 2 : 1;
  return tensor_on(dense.storage(), c10::toRealValueType(dense.scalar_type()),
                   {dense.numel() * parts}, {1}, dense.storage_offset() * parts);
}

at::Tensor collapse_like(const at::Tensor& tensor, const at::Tensor& expanded) {
  at::Tensor collapsed = tensor;
  for (int64_t dim = 0; dim < expanded.dim(); ++dim) {
    if (expanded.stride(dim) == 0 && expanded.size(dim) > 1) {
      collapsed = collapsed.narrow(dim, 0, 1);
    }
  }
  return collapsed;
}

void revoke(const c10::Storage& storage, std::string message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      reworded(std::move(message)));
}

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

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

WriteMark::WriteMark(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  if (tensor.has_storage()) storage = tensor.storage().unsafeGetStorageImpl();
  if (!tensor.is_inference()) version = tensor._version();
}

at::Tensor Copies::add(at::Tensor target, const at::Tensor& source) {
  auto& [targets, sources] = lists[{target.scalar_type(), source.scalar_type()}];
  sources.push_back(source);
  return targets.emplace_back(std::move(target));
}

void Copies::run() const {
  for (const auto& [dtypes, tensors] : lists) at::_foreach_copy_(tensors[0], tensors[1]);
}

BucketWindow::~BucketWindow() {
  if (!in_use()) return;
  const auto release = [](void* owner) { delete static_cast<at::Tensor*>(owner); };
  auto owner = std::make_unique<at::Tensor>(memory_);
  storage_.set_data_ptr_noswap({memory_.data_ptr(), owner.release(), release, memory_.device()});
}

// `watch` uses copy-on-write, which needs a DataPtr whose context is its data pointer.
c10::DataPtr BucketWindow::borrow() const {
  return {memory_.data_ptr(), memory_.data_ptr(), [](void*) {}, memory_.device()};
}

bool BucketWindow::holds(const at::Tensor& tensor) const {
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == storage_.unsafeGetStorageImpl();
}

void BucketWindow::let_go() {
  if (in_use()) {
    const at::Tensor copy = memory_.clone();
    storage_.set_data_ptr_noswap(std::move(copy.storage().mutable_data_ptr()));
  }
  storage_ = {};
}

void BucketWindow::vacate() {
  if (storage_ && !in_use()) return;
  let_go();
  storage_ = c10::Storage(c10::Storage::use_byte_size_t(), memory_.nbytes(), borrow(),
                          c10::GetAllocator(memory_.device().type()));
}

void BucketWindow::adopt(const c10::Storage& storage) {
  let_go();
  memory_.copy_(tensor_on(storage, memory_.scalar_type(), memory_.sizes(), {1}));
  storage_ = storage;
  storage_.set_data_ptr_noswap(borrow());
  storage_.unsafeGetStorageImpl()->set_resizable(false);
}

void BucketWindow::revoke(std::string message) {
  detail::revoke(std::exchange(storage_, {}), std::move(message));
}

// A lazy clone marks the storage as copy-on-write. With the clone gone, the first write only clears
// that mark.
void BucketWindow::watch() {
  if (memory_.numel() > 0) c10::impl::cow::lazy_clone_storage(*storage_.unsafeGetStorageImpl());
}

bool BucketWindow::maybe_written() const {
  return !c10::impl::cow::is_cow_data_ptr(storage_.data_ptr());
}

}  // namespace lockstep::detail
