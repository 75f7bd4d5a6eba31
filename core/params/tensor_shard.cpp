#include "tensor_shard.h"

#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/params/bucket.h>

namespace lockstep::detail {
namespace {

void delete_shard(void* shard) { delete static_cast<TensorShard*>(shard); }

const TensorShard* detached_shard(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  return storage->_mutable_data_ptr_no_checks().cast_context<TensorShard>(delete_shard);
}

}  // namespace

void TensorShard::copy_from(const at::Tensor& whole) const {
  const at::Tensor source = as_real(whole.detach());
  if (is_whole()) {
    const at::Tensor target = as_real(values);
    collapse_like(target, target).copy_(collapse_like(source, target));
    return;
  }
  const at::Tensor laid_out =
      source.strides() == at::IntArrayRef(strides)
          ? source
          : at::empty_strided(sizes, strides, source.options()).copy_(source);
  values.copy_(memory_of(laid_out).narrow(0, *begin, values.numel()));
}

TensorShard shard_of(const at::Tensor& tensor) {
  if (const TensorShard* const shard = detached_shard(tensor)) return *shard;
  Parameter* const parameter = find_parameter(tensor);
  if (parameter == nullptr || parameter->bucket == nullptr) return {tensor.variable_data()};
  return parameter->bucket->resting_weights(*parameter);
}

at::Tensor assemble(const ProcessGroup& group, const TensorShard& shard, bool is_complex) {
  if (!shard.begin) return shard.values;
  const at::Tensor flat = shard.values.new_zeros({c10::multiply_integers(shard.sizes)});
  flat.narrow(0, *shard.begin, shard.values.numel()).copy_(shard.values);
  // Each byte is zero on all ranks but one, so this sum changes no bit.
  group.all_reduce(flat.view(at::kByte));
  const at::Tensor whole = flat.as_strided(shard.sizes, shard.strides);
  return is_complex ? at::view_as_complex(whole) : whole;
}

at::Tensor assemble(const ProcessGroup& group, const at::Tensor& tensor) {
  return assemble(group, shard_of(tensor), tensor.is_complex());
}

c10::Storage storage_for_detached(TensorShard shard, size_t bytes, std::string message) {
  const c10::Device device = shard.values.device();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       {nullptr, new TensorShard(std::move(shard)), delete_shard, device});
  revoke(storage, std::move(message));
  return storage;
}

void restore_if_detached(const ProcessGroup& group, const at::Tensor& parameter) {
  if (detached_shard(parameter) != nullptr) parameter.set_data(assemble(group, parameter));
}

}  // namespace lockstep::detail
