#pragma once

#include <lockstep/core/params/gradient.h>
#include <lockstep/core/params/tensor_shard.h>

namespace lockstep::detail {

class Bucket;
struct Replica;

/// One parameter of an attached model, and its place in a bucket.
struct Parameter {
  /// It is about to be appended to the replica's parameters.
  Parameter(Replica& replica, std::string name, at::Tensor tensor);

  Replica& replica;
  size_t index;
  std::string name;
  at::Tensor tensor;
  /// As they were when the model was attached, with the strides made dense.
  at::ScalarType dtype;
  c10::Device device;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  std::unique_ptr<Gradient> gradient;
  /// Null while the parameter has never been trainable, unless its weights are sharded.
  Bucket* bucket = nullptr;
  int64_t offset = 0;
  /// If its weights are sharded: the checksum of the last whole value that was assigned to it.
  uint64_t assigned_checksum = 0;

  /// Its length in a bucket, where a complex number takes two elements.
  int64_t elements() const;
  /// Whether its dtype, shape and device are still those above.
  bool unchanged() const;
  /// Throws unless they are.
  void check_unchanged() const;
  /// Whether `other` has this parameter's dtype and shape, and the order of its elements.
  bool is_laid_out(const at::Tensor& other) const;

  /// The elements of a tensor of its shape as a flat one, in that order. It copies only if it must.
  at::Tensor flattened(const at::Tensor& other) const;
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
std::vector<std::vector<Parameter*>> split_overlapping(std::vector<Parameter*> parameters);

/// Throws if two of these parameters, which are sharded, share memory.
void refuse_overlap(std::vector<Parameter*> parameters);

}  // namespace lockstep::detail
