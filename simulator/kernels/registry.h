#pragma once

// lockstep's own kernels, compiled once more for the host. When the CUDA build launches one, the
// simulator finds this host version by its one argument, and runs it with the same grid.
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

/// Takes a copy of a launch's argument, and returns what each thread runs.
using KernelBinder = std::function<void()> (*)(const void* argument, KernelArrays& arrays);

/// For all kernels whose argument has that type.
void register_kernels(const std::type_info& argument, KernelBinder bind);

/// Launches the host version of the kernel with this demangled signature. False if it has none.
bool launch_on_host(const std::string& signature, dim3 grid, dim3 block, void** arguments,
                    cudaStream_t stream);

}  // namespace lockstep::simulator
