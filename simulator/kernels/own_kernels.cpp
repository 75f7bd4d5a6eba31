// lockstep's kernels, from the source that nvcc compiles.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <lockstep/ops/kernels/problems.h>
#include <lockstep/simulator/kernels/device_on_host.h>
#include <lockstep/simulator/kernels/registry.h>

// clang-format off
#include <lockstep/simulator/kernels/cuda_on_host.h>
#include <lockstep/ops/kernels/gpu/all.cuh>
// clang-format on

namespace lockstep::simulator {
namespace {

using namespace models::kernels;

// The same `launch_for` that picked the GPU's kernel picks its host version.
template <class P>
std::function<void()> bind_problem(const void* argument, KernelArrays& arrays) {
  P problem = *static_cast<const P*>(argument);
  for (Array& array :
       std::span(reinterpret_cast<Array*>(&problem.arrays), sizeof problem.arrays / sizeof(Array)))
    arrays.add(array.data, array.bytes, array.is_written);
  return [problem, kernel = launch_for(problem).kernel] { kernel(problem); };
}

template <class... Problems>
void register_all(const std::variant<Problems...>* /*any*/) {
  (register_kernels(typeid(Problems), bind_problem<Problems>), ...);
}

__attribute__((constructor)) void register_own_kernels() {
  register_all(static_cast<AnyProblem*>(nullptr));
}

}  // namespace
}  // namespace lockstep::simulator
