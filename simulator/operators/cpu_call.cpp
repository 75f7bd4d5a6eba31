#include "cpu_call.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

namespace lockstep::simulator {
namespace {

// The call may run on the program's own thread, whose autograd and autocast must not see it.
class BelowAutograd {
 private:
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
};

bool has_type(const c10::Argument& argument, c10::TypeKind kind) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.real_type())->kind() == kind;
}

at::ScalarType widened(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
}

}  // namespace

PhiloxState PhiloxState::now() const {
  if (replay_seed == nullptr) return *this;
  return {static_cast<uint64_t>(*replay_seed), *replay_offset + offset};
}

at::Generator PhiloxState::cpu_generator() const {
  return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(seed) + offset));
}

PhiloxState& philox_state() {
  thread_local PhiloxState state;
  return state;
}

bool has_values(const c10::OperatorHandle& op, const StandIn& stand_in) {
  if (stand_in.compute) return true;
  // Without a generator to pass, the CPU kernel would draw from the program's own.
  const bool repeatable = !op.hasTag(at::Tag::nondeterministic_seeded) ||
                          op.schema().argumentIndexWithName("generator").has_value();
  return repeatable && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

CpuCall::CpuCall(const c10::OperatorHandle& op, const StandIn& stand_in, const Stack& arguments,
                 std::vector<bool> written, PhiloxState random)
    : op_(op), stand_in_(&stand_in), written_(std::move(written)), random_(random) {
  const BelowAutograd below;
  // Some CPU kernels ask whether two arguments are one tensor.
  std::unordered_map<const void*, at::Tensor> views;
  for (const c10::IValue& argument : arguments) {
    arguments_.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      at::Tensor& view = views[tensor.unsafeGetTensorImpl()];
      if (view.defined()) return view;
      view = tensor.is_cuda() ? host_view(tensor) : tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        view.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return view;
    }));
  }
}

// CUDA's kernels accumulate 16-bit values in fp32 and round once, and accept mixtures of the two
// that the CPU's do not. Where each element stands alone, the dtype is part of the meaning.
bool CpuCall::computes_in_fp32() const {
  return stand_in_->compute ||
         !(op_.hasTag(at::Tag::pointwise) || op_.hasTag(at::Tag::nondeterministic_seeded) ||
           op_.schema().name() == "aten::copy_");
}

c10::IValue CpuCall::argument_for_cpu(size_t index) const {
  const c10::Argument& formal = op_.schema().arguments()[index];
  const c10::IValue& value = arguments_[index];
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (has_type(formal, c10::TypeKind::GeneratorType)) return philox_state().cpu_generator();
  if (!computes_in_fp32()) return value;
  if (formal.name() == "half_to_float") return false;
  if (value.isInt() && has_type(formal, c10::TypeKind::ScalarTypeType)) {
    return widened(value.toScalarType());
  }
  return map_tensors(
      value, [](const at::Tensor& tensor) { return tensor.to(widened(tensor.scalar_type())); });
}

Stack CpuCall::run() const {
  const BelowAutograd below;
  philox_state() = random_.now();
  Stack given;
  for (size_t index = 0; index < arguments_.size(); ++index) {
    given.push_back(argument_for_cpu(index));
  }
  Stack stack = given;
  stand_in_->compute ? stand_in_->compute->callBoxed(op_, {}, &stack) : op_.callBoxed(stack);

  for (size_t index = 0; index < arguments_.size(); ++index) {
    if (!written_[index]) continue;
    const auto views = tensors_in(arguments_[index]);
    const auto wide = tensors_in(given[index]);
    for (size_t each = 0; each < views.size(); ++each) {
      if (!wide[each].is_same(views[each]))
        views[each].resize_(wide[each].sizes()).copy_(wide[each]);
    }
  }
  return stack;
}

void store(const at::Tensor& target, const at::Tensor& value) {
  const BelowAutograd below;
  if (target.numel() == 0) return;
  // A gradient that was not asked for, or a result that only a stand-in's backward is given.
  if (!value.defined()) {
    target.zero_();
    return;
  }
  TORCH_CHECK(value.numel() == target.numel(), "the simulator cannot run it, since a result is ",
              value.sizes(), " on the CPU and ", target.sizes(), " on a GPU.");
  target.copy_(value.reshape(target.sizes()));
}

}  // namespace lockstep::simulator
