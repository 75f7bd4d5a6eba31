#include "registry.h"

#include <map>
#include <mutex>
#include <regex>

#include <c10/util/Type.h>

#include <lockstep/simulator/kernels/grid.h>
#include <lockstep/simulator/machine/gpus.h>

namespace lockstep::simulator {
namespace {

/// By the end of their kernels' signatures.
using Binders = std::map<std::string, KernelBinder>;

struct Kernel {
  /// Such as `scan<Bf16, OneState>`.
  std::string name;
  KernelCounts* counts = nullptr;
};

// The result lives for ever.
const Kernel& kernel_of(const std::string& signature) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Kernel& kernel = immortal<std::map<std::string, Kernel>>()[signature];
  if (kernel.counts == nullptr) {
    kernel.name = std::regex_replace(signature, std::regex(R"(^void |\w+::|\([^(]*$)"), "");
    kernel.counts = &report().kernels.add(kernel.name);
  }
  return kernel;
}

}  // namespace

void register_kernels(const std::type_info& argument, KernelBinder bind) {
  immortal<Binders>()["(" + c10::demangle(argument.name()) + ")"] = bind;
}

bool launch_on_host(const std::string& signature, dim3 grid, dim3 block, void** arguments,
                    cudaStream_t stream) {
  const Binders& binders = immortal<Binders>();
  const auto binder = std::ranges::find_if(
      binders, [&](const auto& entry) { return signature.ends_with(entry.first); });
  if (binder == binders.end()) return false;

  const Kernel& kernel = kernel_of(signature);
  const int64_t warps_of_block = ((block.x * block.y * block.z) + kWarpSize - 1) / kWarpSize;
  kernel.counts->count_launch(warps_of_block * grid.x * grid.y * grid.z);
  KernelArrays arrays;
  const std::function<void()> thread = binder->second(arguments[0], arrays);
  bool skipped = false;
  bool in_reach = true;
  for (const Access& array : arrays.accesses) {
    report().operator_bytes += static_cast<int64_t>(array.run_bytes);
    skipped |= too_large_to_compute(array.run_bytes);
    in_reach &= array.run_bytes == 0 || owner_of(array.address) == current_gpu();
  }
  ++report().launches;
  const auto run = [=, accesses = arrays.accesses] {
    if (!in_reach) throw std::runtime_error("one of its arrays is not on its GPU.");
    if (!skipped) return run_grid(grid, block, thread);
    for (const Access& array : accesses) {
      if (array.writes) clear(const_cast<void*>(array.address), array.run_bytes);
    }
  };
  launch(stream, {kernel.name, std::move(arrays.accesses), run});
  return true;
}

}  // namespace lockstep::simulator
