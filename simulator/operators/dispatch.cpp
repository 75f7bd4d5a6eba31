// Replaces each of LibTorch's CUDA operators with two steps. First its real host code runs in a
// rehearsal, so its checks of devices and dtypes, its allocations and its number of launches are
// the real ones. Then one launch has the CPU compute the values, in the same memory.
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <lockstep/simulator/machine/gpus.h>
#include <lockstep/simulator/machine/memory.h>
#include <lockstep/simulator/machine/rehearsal.h>
#include <lockstep/simulator/machine/streams.h>
#include <lockstep/simulator/operators/cpu_call.h>

namespace lockstep::simulator {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

void follow_allocator() {
  static std::once_flag once;
  std::call_once(once, [] {
    at::globalContext().lazyInitDevice(at::kCUDA);
    allocator::attachAllocatorTraceTracker([](const auto& entry) {
      using Action = decltype(entry.action_);
      if (entry.action_ != Action::ALLOC && entry.action_ != Action::FREE_COMPLETED) return;
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* const address = reinterpret_cast<const void*>(entry.addr_);
      entry.action_ == Action::ALLOC ? note_allocation(address, entry.size_) : note_free(address);
    });
  });
}

std::vector<c10::Device> devices_in(c10::ArrayRef<c10::IValue> arguments) {
  std::vector<c10::Device> devices;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) devices.push_back(argument.toDevice());
    for (const at::Tensor& tensor : tensors_in(argument)) {
      if (std::ranges::count(devices, tensor.device()) == 0) devices.push_back(tensor.device());
    }
  }
  return devices;
}

c10::Device gpu_among(const std::vector<c10::Device>& devices) {
  const auto found = std::ranges::find_if(devices, &c10::Device::is_cuda);
  const bool known = found != devices.end() && found->has_index();
  return known ? *found : c10::Device(at::kCUDA, c10::cuda::current_device());
}

std::vector<bool> written_arguments(const c10::FunctionSchema& schema, const Stack& arguments) {
  // Batch normalisation updates its running statistics, although its schemas do not say so.
  const std::optional<int> training = schema.argumentIndexWithName("training");
  const bool updates_statistics = schema.name().find("backward") == std::string::npos &&
                                  (!training || arguments[*training].toBool());
  std::vector<bool> written;
  for (const c10::Argument& formal : schema.arguments()) {
    written.push_back((formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
                      (updates_statistics && formal.name().starts_with("running_")));
  }
  return written;
}

at::Generator generator_of(const Stack& arguments, c10::Device gpu) {
  const auto passed = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  // The host code is about to refuse a generator of the CPU.
  return passed != arguments.end() && passed->toGenerator().defined() &&
                 passed->toGenerator().device().is_cuda()
             ? passed->toGenerator()
             : at::cuda::detail::getDefaultCUDAGenerator(gpu.index());
}

PhiloxState state_of(const at::Generator& generator) {
  const at::PhiloxCudaState state =
      generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(/*increment=*/0);
  if (!state.captured_) return {state.seed_.val, state.offset_.val};
  return {.offset = state.offset_intragraph_,
          .replay_seed = static_cast<const int64_t*>(on_host(state.seed_.ptr)),
          .replay_offset = static_cast<const int64_t*>(on_host(state.offset_.ptr))};
}

// The dtype that 16-bit arguments, which the CPU computes in fp32, give to a result in fp32.
at::ScalarType floating_dtype_of(const Stack& arguments) {
  for (const c10::IValue& argument : arguments) {
    for (const at::Tensor& tensor : tensors_in(argument)) {
      if (at::isReducedFloatingType(tensor.scalar_type())) return tensor.scalar_type();
      if (tensor.is_floating_point()) return at::kFloat;
    }
  }
  return at::kFloat;
}

// In LibTorch 2.10, the kernel takes all targets to have the dtype of the first. The CPU's values
// would hide that.
void check_foreach_copy(const Stack& arguments) {
  const auto is_mixed = [](const c10::IValue& list) {
    const std::vector<at::Tensor> all = tensors_in(list);
    return std::ranges::any_of(all,
                               [&](const at::Tensor& x) { return x.dtype() != all[0].dtype(); });
  };
  if (is_mixed(arguments[0]) && !is_mixed(arguments[1]))
    fault(
        "aten::_foreach_copy_ gets targets of several dtypes, for which CUDA's kernel can write "
        "wrong bits. Copy each dtype by itself.");
}

/// One call, between its two steps.
struct Call {
  const c10::OperatorHandle& op;
  Stack arguments;
  c10::Device gpu;
  std::vector<bool> written;
  PhiloxState random = {};
};

class SimulatedOperator final : public c10::OperatorKernel {
 public:
  SimulatedOperator(const c10::OperatorHandle& op, StandIn stand_in)
      : name_(op.schema().name()),
        real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        stand_in_(std::move(stand_in)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (Rehearsal::current() != nullptr) return run_host_code(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const std::vector<c10::Device> devices = devices_in(arguments);
    follow_allocator();
    // Between devices LibTorch copies with cudaMemcpyAsync, which needs no help. A copy of a
    // tensor to itself does nothing.
    if (name_ == "aten::copy_" && (devices.size() > 1 || arguments[0].is(arguments[1])))
      return real_.callBoxed(op, keys, stack);

    Call call{op, arguments.vec(), gpu_among(devices)};
    if (name_ == "aten::_foreach_copy_") check_foreach_copy(call.arguments);
    call.written = written_arguments(op.schema(), call.arguments);
    // A write to a copy-on-write tensor copies it first, which a rehearsal would only count.
    for (size_t index = 0; index < call.arguments.size(); ++index) {
      for (const at::Tensor& each : tensors_in(call.arguments[index])) {
        if (call.written[index] && each.has_storage()) each.storage().mutable_data();
      }
    }
    const c10::cuda::CUDAGuard guard(call.gpu);
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      call.random = state_of(generator_of(call.arguments, call.gpu));
    torch::jit::drop(*stack, call.arguments.size());
    std::ranges::move(simulate(call, keys), std::back_inserter(*stack));
  }

 private:
  Stack simulate(const Call& call, c10::DispatchKeySet keys) {
    Stack results = call.arguments;
    std::optional<Rehearsal> rehearsal(std::in_place);
    try {
      run_host_code(call.op, keys, &results);
    } catch (const std::exception&) {
      if (!rehearsal->cut_short) throw;
    }
    const bool cut_short = rehearsal->cut_short;
    const int64_t launches = rehearsal->called_cublas ? 1 : rehearsal->launches;
    rehearsal.reset();
    if (launches == 0 && !cut_short) return results;

    report().launches += std::max<int64_t>(launches, 1);
    std::call_once(counted_, [&] { calls_ = &report().operators.add(name_); });
    ++*calls_;
    if (cut_short) return compute_on_host(call);
    launch_computation(call, results);
    return results;
  }

  void run_host_code(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    if (!stand_in_.allocate) return real_.callBoxed(op, keys, stack);
    const auto devices = devices_in(torch::jit::last(*stack, op.schema().arguments().size()));
    TORCH_CHECK(devices.size() == 1,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                devices[0], " and ", devices[1], "! (in ", name_, ")");
    stand_in_.allocate->callBoxed(op, keys, stack);
    ++Rehearsal::current()->launches;
  }

  CpuCall on_cpu(const Call& call) const {
    TORCH_CHECK_NOT_IMPLEMENTED(has_values(call.op, stand_in_), "the simulator cannot run ",
                                c10::toString(call.op.operator_name()),
                                ", which has no counterpart on the CPU.");
    return {call.op, stand_in_, call.arguments, call.written, call.random};
  }

  static std::vector<Access> accesses_of(const Call& call, const std::vector<at::Tensor>& results) {
    std::vector<Access> accesses;
    const auto add = [&](const at::Tensor& tensor, bool writes) {
      if (!tensor.defined() || !tensor.is_cuda()) return;
      accesses.push_back(access_to(tensor, writes));
      report().operator_bytes += static_cast<int64_t>(accesses.back().bytes());
    };
    for (size_t index = 0; index < call.arguments.size(); ++index) {
      for (const at::Tensor& each : tensors_in(call.arguments[index]))
        add(each, call.written[index]);
    }
    for (const at::Tensor& result : results) add(result, true);
    return accesses;
  }

  // The results that are not arguments as well, with a place for each undefined one.
  static std::vector<at::Tensor> new_tensors(const c10::FunctionSchema& schema,
                                             const Stack& results) {
    std::vector<at::Tensor> tensors;
    for (size_t index = 0; index < results.size(); ++index) {
      if (schema.returns()[index].alias_info() != nullptr) continue;
      if (results[index].isTensor()) tensors.push_back(results[index].toTensor());
      if (results[index].isTensorList()) {
        std::ranges::move(results[index].toTensorVector(), std::back_inserter(tensors));
      }
    }
    return tensors;
  }

  void launch_computation(const Call& call, const Stack& results) const {
    std::vector<at::Tensor> targets = new_tensors(call.op.schema(), results);
    Launch work{.name = name_, .accesses = accesses_of(call, targets)};
    if (std::ranges::any_of(work.accesses, too_large_to_compute, &Access::bytes)) {
      work.run = [accesses = work.accesses] {
        for (const Access& access : accesses) access.writes ? clear(access) : void();
      };
    } else {
      // The host code has filled in any result that lies on the CPU.
      for (at::Tensor& each : targets) {
        each = each.defined() && each.is_cuda() ? host_view(each) : at::Tensor();
      }
      work.run = [cpu_call = on_cpu(call), targets, &schema = call.op.schema()] {
        const std::vector<at::Tensor> values = new_tensors(schema, cpu_call.run());
        for (size_t index = 0; index < targets.size(); ++index) {
          if (targets[index].defined()) store(targets[index], values.at(index));
        }
      };
    }
    launch(c10::cuda::getCurrentCUDAStream(), std::move(work));
  }

  // For an operator such as `nonzero`, whose host code needs values to go on. The host waits for
  // the stream, as it does on a real GPU, and the CPU kernel then decides the shapes too.
  Stack compute_on_host(const Call& call) const {
    const CpuCall cpu_call = on_cpu(call);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    launch(stream, {.name = name_, .accesses = accesses_of(call, {}), .run = [] {}});
    stream.synchronize();
    Stack results = cpu_call.run();
    if (call.op.hasTag(at::Tag::nondeterministic_seeded)) {
      // The host code did not get as far as moving the generator on.
      generator_of(call.arguments, call.gpu).set_offset(call.random.offset + 4);
    }

    const auto upload = [&](const at::Tensor& target, const at::Tensor& value) {
      const at::Tensor view = host_view(target);
      if (view.const_data_ptr() == value.const_data_ptr()) return target;
      launch(stream, {name_, {access_to(target, true)}, [view, value] { store(view, value); }});
      return target;
    };
    Stack written;
    for (size_t index = 0; index < call.arguments.size(); ++index) {
      if (!call.written[index] || !call.arguments[index].isTensor()) continue;
      const at::Tensor& value = cpu_call.arguments()[index].toTensor();
      written.emplace_back(upload(call.arguments[index].toTensor().resize_(value.sizes()), value));
    }
    const auto upload_new = [&](const at::Tensor& value) {
      const auto dtype = value.scalar_type() == at::kFloat ? floating_dtype_of(call.arguments)
                                                           : value.scalar_type();
      return upload(at::empty_like(value, at::dtype(dtype).device(call.gpu)), value);
    };
    auto next_written = written.begin();
    for (size_t index = 0; index < results.size(); ++index) {
      const bool is_argument = call.op.schema().returns()[index].alias_info() != nullptr;
      results[index] = is_argument ? *next_written++ : map_tensors(results[index], upload_new);
    }
    return results;
  }

  std::string name_;
  c10::SafeKernelFunction real_;
  StandIn stand_in_;
  std::once_flag counted_;
  std::atomic<int64_t>* calls_ = nullptr;
};

// These move no values, or only through cudaMemcpyAsync.
bool needs_no_simulation(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> kNames{
      "aten::_local_scalar_dense", "aten::empty",   "aten::empty_strided",
      "aten::record_stream",       "aten::resize_", "aten::set_"};
  const c10::AliasInfo* const alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return kNames.contains(schema.name()) || (alias != nullptr && !alias->isWrite());
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

__attribute__((constructor)) void replace_operators() {
  StandIns stand_ins;
  for (const auto add :
       {add_attention, add_convolution, add_layers, add_normalization, add_recurrent_cells}) {
    add(stand_ins);
  }
  auto& dispatcher = c10::Dispatcher::singleton();
  auto names = dispatcher.getAllOpNamesForDispatchKey(c10::DispatchKey::CUDA);
  // These have one kernel for all devices, which reaches CUDA without the dispatcher.
  for (const char* name : {"aten::copy_", "aten::convolution", "aten::convolution_backward"}) {
    if (std::ranges::count(names, c10::OperatorName(name, "")) == 0) names.emplace_back(name, "");
  }

  // LibTorch warns of each kernel that is replaced.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never destroyed, since that would undo the replacement while the process exits.
  auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const c10::OperatorName& name : names) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || needs_no_simulation(op->schema())) continue;
    auto kernel = std::make_unique<SimulatedOperator>(*op, stand_ins[c10::toString(name)]);
    library->impl(c10::toString(name).c_str(),
                  torch::dispatch(c10::DispatchKey::CUDA,
                                  torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
  // A traced model calls the operator below `convolution`.
  library->impl(
      "_convolution",
      torch::dispatch(c10::DispatchKey::CUDA,
                      [](const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                         at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                         at::IntArrayRef output_padding, int64_t groups, bool, bool, bool, bool) {
                        return at::convolution(input, weight, bias, stride, padding, dilation,
                                               transposed, output_padding, groups);
                      }));
  // This sends recurrent layers to LibTorch's own cells, which have stand-ins, and not to cuDNN.
  for (const auto key : {c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA}) {
    library->impl("cudnn_is_acceptable",
                  torch::dispatch(key, [](const at::Tensor&) { return false; }));
  }
  // Python's layers lay their weights out for cuDNN all the same, and drop the result.
  library->impl(
      "_cudnn_rnn_flatten_weight",
      torch::dispatch(c10::DispatchKey::CUDA,
                      [](at::TensorList weights, int64_t, int64_t, int64_t, int64_t, int64_t,
                         int64_t, bool, bool) { return weights[0].new_empty({0}); }));
}

}  // namespace
}  // namespace lockstep::simulator
