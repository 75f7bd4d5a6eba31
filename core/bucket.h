#pragma once

#include <deque>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/part.h>

namespace lockstep::detail {

struct Bucket;
class Health;
class Reducer;

/// One parameter: its place in a bucket, and where its gradient stands.
struct Slot {
  Slot(Reducer& reducer, size_t index, std::string name, at::Tensor parameter);

  Reducer& reducer;
  size_t index;
  std::string name;
  at::Tensor parameter;
  /// As it was when it was attached. The strides are dense.
  at::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  /// Null while it has never been trainable, unless it is fully sharded.
  Bucket* bucket = nullptr;
  int64_t offset = 0;

  /// Its hook has fired in this backward, or is not going to.
  bool arrived = false;
  /// This rank has added to its gradient since the last reduction.
  bool local = false;
  /// The bucket holds its reduced gradient, which no step has used yet.
  bool reduced = false;
  /// An earlier reduced gradient, set aside so that the exact form does not divide it again.
  at::Tensor kept;
  /// A gradient that came after its bucket had left.
  at::Tensor late;
  /// What `lend_home` gave out, while somebody still holds it.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> lent{
      at::Tensor().getIntrusivePtr()};
  /// That of `.grad` after the last local backward, to notice a zero_grad.
  int64_t version = 0;

  /// The parameter's place in one of its bucket's whole buffers, with its shape and strides.
  at::Tensor view(const at::Tensor& buffer) const;
  /// Its run in one of the bucket's `own_` buffers: flat, and possibly empty.
  at::Tensor own(const at::Tensor& own_buffer) const;
  /// Where that run begins in the parameter.
  int64_t own_begin() const;
  /// Describes a flat tensor that corresponds to that run.
  Part part(const at::Tensor& own_values) const;
  /// That run of the parameter itself. If something has replaced the parameter's storage, its new
  /// values are first moved to where the bucket expects them.
  at::Tensor own_weights() const;

  /// Whether `tensor` is the gradient's place in the bucket.
  bool is_home(const at::Tensor& tensor) const;
  /// That place, for a gradient to be computed into, or an undefined tensor if it is taken.
  at::Tensor lend_home();
  /// That place, to be written over. Any other gradient that lives there is moved out first.
  at::Tensor vacate_home();
};

/// Parameters of one dtype, whose gradients travel as one flat tensor. Each starts at a multiple of
/// 64 elements, as does each rank's slice: fused optimizers round differently when cut elsewhere.
struct Bucket {
  /// Collective. Gives the slots their offsets and allocates what `sharding` keeps for good.
  Bucket(Communicator& communicator, std::vector<Slot*> slots, Sharding sharding);

  std::vector<Slot*> slots;
  Sharding sharding;
  std::string label;
  int64_t elements = 0;

  /// With full sharding this is undefined, except while a block's backward fills it.
  at::Tensor gradients;
  /// Undefined without sharding. With full sharding it has storage only while a block runs.
  at::Tensor weights;
  /// The slice that this rank's optimizer works on. Without sharding, that is all of it.
  int64_t own_begin = 0;
  at::Tensor own_gradients;
  at::Tensor own_weights;

  /// The slots that this backward still waits for.
  int64_t awaited = 0;
  /// It has left in this backward, or its turn has passed.
  bool sent = false;
  std::optional<PendingWork> in_flight;

  /// Starts to sum `gradients` over the ranks. `wait` leaves the sum in `own_gradients`, or with
  /// full sharding adds it.
  void send(Communicator& communicator, Health& health, std::optional<at::ScalarType> compression,
            Site site);
  void wait();
};

/// Cuts parameters into buckets, in an order and at sizes that depend on the arguments alone. The
/// first buckets are small: they are the last to leave, when no backward is left to hide them.
std::vector<std::vector<Slot*>> plan_buckets(const std::vector<Slot*>& slots, int64_t bucket_bytes);

}  // namespace lockstep::detail
