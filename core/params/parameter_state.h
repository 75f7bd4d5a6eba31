#pragma once

#include <lockstep/core/params/storage.h>
#include <lockstep/core/params/tensor_shard.h>

namespace lockstep::detail {

class Bucket;
class Replica;

/// Changes when a tensor is edited in place or is given other memory. Only a write through
/// `.data()` escapes it.
struct WriteMark {
  WriteMark() = default;
  explicit WriteMark(const at::Tensor& tensor);
  bool operator==(const WriteMark&) const = default;

  const void* storage = nullptr;
  int64_t version = 0;
};

/// One parameter of an attached model, and its place in a bucket.
struct ParameterState {
  ParameterState(Replica& replica, size_t index, std::string name, at::Tensor tensor);

  Replica& replica;
  size_t index;
  std::string name;
  at::Tensor tensor;
  /// As they were when the model was attached, with the strides made dense.
  at::ScalarType dtype;
  c10::Device device;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  /// Null while the parameter has never been trainable, unless its weights are sharded.
  Bucket* bucket = nullptr;
  int64_t offset = 0;
  /// If its weights are sharded: the checksum of the last whole value that was assigned to it.
  uint64_t assigned = 0;
  /// Whether `linear` has used it as its weight or bias, so that autocast will ask for its cast.
  bool is_of_linear = false;

  /// Its length in a bucket, where a complex number takes two elements.
  int64_t elements() const;
  /// Whether its dtype, shape and device are still those above.
  bool unchanged() const;
  /// Throws unless they are.
  void check_unchanged() const;
  /// Whether `other` has this parameter's dtype and shape, and the order of its elements.
  bool is_laid_out(const at::Tensor& other) const;

  /// A tensor of this parameter's dtype, shape and strides on a storage of its size.
  at::Tensor on(const c10::Storage& storage) const;
  /// The same on a flat tensor of `elements()`.
  at::Tensor shaped(const at::Tensor& flat) const;
  /// A tensor of that shape without memory, every use of which throws `message`.
  at::Tensor unavailable(std::string message) const;

  /// Its flat part of a buffer that has the length of its bucket.
  at::Tensor part_of(const at::Tensor& whole_buffer) const;
  /// Its flat part, which may be empty, of a buffer that has the length of this rank's slice.
  at::Tensor own_part_of(const at::Tensor& own_buffer) const;
  /// Describes a flat tensor that corresponds to that part.
  TensorShard shard(const at::Tensor& own_values) const;
};

/// Splits parameters into as few lists as it takes for no two in one list to share memory. They
/// keep their order.
std::vector<std::vector<ParameterState*>> split_overlapping(
    std::vector<ParameterState*> parameters);

/// Throws if two of these parameters, which are sharded, share memory.
void refuse_overlap(std::vector<ParameterState*> parameters);

}  // namespace lockstep::detail
