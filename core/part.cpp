#include "part.h"

#include <lockstep/core/autograd.h>
#include <lockstep/core/bucket.h>

namespace lockstep::detail {

void Part::copy_from(const at::Tensor& whole) const {
  if (!begin) {
    values.copy_(whole);
    return;
  }
  const at::Tensor laid_out =
      whole.strides() == at::IntArrayRef(strides)
          ? whole
          : at::empty_strided(sizes, strides, whole.options()).copy_(whole.detach());
  values.copy_(memory_of(laid_out).narrow(0, *begin, values.numel()));
}

Part part_of(const at::Tensor& tensor) {
  const Slot* const slot = slot_of(tensor);
  if (slot == nullptr || slot->bucket == nullptr || slot->bucket->sharding != Sharding::full) {
    return {tensor.variable_data()};
  }
  return slot->part(slot->own(slot->bucket->own_weights));
}

at::Tensor assemble(const ProcessGroup& group, const Part& part) {
  if (!part.begin) return part.values;
  const at::Tensor whole = part.values.new_zeros({c10::multiply_integers(part.sizes)});
  whole.narrow(0, *part.begin, part.values.numel()).copy_(part.values);
  // Each byte is zero on all ranks but one, so this sum changes no bit.
  group.all_reduce(whole.view(at::kByte));
  return whole.as_strided(part.sizes, part.strides);
}

}  // namespace lockstep::detail
