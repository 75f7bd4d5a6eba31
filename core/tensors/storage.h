#pragma once

#include <map>

#include <ATen/core/Tensor.h>

// The memory of tensors: sharing it, copying it, watching it, and taking it away.
namespace lockstep::detail {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// A new tensor on `storage`, with a version counter of its own. Autograd does not take it for a
/// view.
at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes,
                     at::IntArrayRef strides, int64_t offset = 0);

/// Whether the two tensors have one storage. Unlike `is_alias_of`, this does not read a storage
/// that would throw.
bool same_storage(const at::Tensor& one, const at::Tensor& other);

/// A complex tensor as pairs of real numbers. Any other tensor is returned as it is.
at::Tensor as_real(const at::Tensor& tensor);

/// The memory of a dense tensor, as a flat tensor of real numbers.
at::Tensor memory_of(const at::Tensor& dense);

/// `tensor` cut to length 1 in each dimension in which `expanded` repeats one element, so that it
/// can be written to or copied from.
at::Tensor collapse_like(const at::Tensor& tensor, const at::Tensor& expanded);

/// From now on every read or write of `storage`, through any tensor, throws `message`.
void revoke(const c10::Storage& storage, std::string message);

/// The dense tensors that hold a tensor's values. Autograd does not see a write to them. A sparse
/// tensor has several, and an expanded one has one that is smaller.
std::vector<at::Tensor> dense_parts_of(const at::Tensor& tensor);

c10::Stream current_stream(c10::Device device);

/// The storage and the version of a tensor. Only a write through `.data()` changes neither.
struct WriteMark {
  WriteMark() = default;
  explicit WriteMark(const at::Tensor& tensor);
  bool operator==(const WriteMark&) const = default;

  const void* storage = nullptr;
  int64_t version = 0;
};

/// Collects copies between tensors, so that a GPU makes them in a few launches.
struct Copies {
  /// Returns `target`.
  at::Tensor add(at::Tensor target, const at::Tensor& source);
  void run() const;

  /// The targets and their sources. CUDA's `_foreach_copy_` needs one dtype in each list.
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::array<std::vector<at::Tensor>, 2>> lists;
};

/// A storage that covers one parameter's part of a bucket. Users get tensors on this storage and
/// never on the bucket's, so lockstep can tell whether they still hold one, and `torch::save`
/// writes no more than that part.
class BucketWindow {
 public:
  /// `memory` is that part, as a flat tensor.
  explicit BucketWindow(at::Tensor memory) : memory_(std::move(memory)) {}
  BucketWindow(const BucketWindow&) = delete;
  BucketWindow& operator=(const BucketWindow&) = delete;
  /// Tensors that are still on the window keep the bucket's memory alive.
  ~BucketWindow();

  const at::Tensor& memory() const { return memory_; }
  const c10::Storage& storage() const { return storage_; }
  bool holds(const at::Tensor& tensor) const;
  /// Whether any tensor is on the window.
  bool in_use() const { return storage_ && storage_.use_count() > 1; }

  /// Prepares the memory to be overwritten. Tensors that are on it move to a copy.
  void vacate();
  /// Moves the values of a storage of the same size here, with every tensor that is on it.
  void adopt(const c10::Storage& storage);
  /// Makes the tensors that are on the window throw `message`.
  void revoke(std::string message);

  /// Starts to watch for writes. Unlike a version counter, this also sees those through `.data()`.
  void watch();
  bool maybe_written() const;

 private:
  c10::DataPtr borrow() const;
  void let_go();

  at::Tensor memory_;
  c10::Storage storage_;
};

}  // namespace lockstep::detail
