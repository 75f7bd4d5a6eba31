#pragma once

// lockstep's own kernels, compiled once more for the host. When the CUDA build launches one, the
// simulator finds this twin by its name, and runs it with the same grid and arguments.
#include <typeinfo>

#include <lockstep/simulator/machine/memory.h>
#include <lockstep/simulator/machine/streams.h>

namespace lockstep::simulator {

/// Collects the arrays that a kernel's arguments point to.
struct KernelArrays {
  /// Notes an array, and turns the pointer into one that host code can use. A null pointer is
  /// passed over.
  void add(void*& pointer, size_t bytes, bool is_written) {
    if (pointer == nullptr) return;
    accesses.push_back({pointer, bytes, is_written});
    pointer = on_host(pointer);
  }

  std::vector<Access> accesses;
};

/// Takes copies of a launch's arguments, and returns what each thread runs.
using KernelBinder = std::function<std::function<void()>(void** arguments, KernelArrays& arrays)>;

void register_kernel(const std::type_info& tag, std::string_view title, KernelBinder bind);

template <auto kKernel>
struct KernelTag {};

/// `list_arrays` gets the kernel's arguments, and adds every pointer among them.
template <auto kKernel, class... Arguments>
void register_kernel(std::string_view title, void (*list_arrays)(KernelArrays&, Arguments&...)) {
  register_kernel(typeid(KernelTag<kKernel>), title, [=](void** given, KernelArrays& arrays) {
    std::tuple<Arguments...> copies{*static_cast<Arguments*>(*given++)...};
    std::apply([&](Arguments&... each) { list_arrays(arrays, each...); }, copies);
    return [copies] { std::apply(kKernel, copies); };
  });
}

/// Launches the twin of the kernel with this demangled name. False if it has none.
bool launch_on_host(const std::string& name, dim3 grid, dim3 block, void** arguments,
                    cudaStream_t stream);

}  // namespace lockstep::simulator
