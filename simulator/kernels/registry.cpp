#include "registry.h"

#include <c10/util/Type.h>

#include <lockstep/simulator/kernels/grid.h>
#include <lockstep/simulator/machine/gpus.h>

namespace lockstep::simulator {
namespace {

struct Kernel {
  /// The demangled name of its tag, which holds the kernel's own.
  std::string tag;
  std::string_view title;
  KernelBinder bind;
};

std::vector<Kernel>& kernels() { return immortal<std::vector<Kernel>>(); }

}  // namespace

void register_kernel(const std::type_info& tag, std::string_view title, KernelBinder bind) {
  kernels().push_back({c10::demangle(tag.name()), title, std::move(bind)});
}

bool launch_on_host(const std::string& name, dim3 grid, dim3 block, void** arguments,
                    cudaStream_t stream) {
  const auto kernel = std::ranges::find_if(
      kernels(), [&](const Kernel& known) { return known.tag.find(name) != std::string::npos; });
  if (kernel == kernels().end()) return false;

  KernelArrays arrays;
  const std::function<void()> thread = kernel->bind(arguments, arrays);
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
  launch(stream, {kernel->title, std::move(arrays.accesses), run});
  return true;
}

}  // namespace lockstep::simulator
