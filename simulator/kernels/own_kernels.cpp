// lockstep's kernels, from the source that nvcc compiles.
#include <span>

#include <lockstep/models/kernels/thread_lanes.h>
#include <lockstep/simulator/kernels/registry.h>

// clang-format off
#include <lockstep/simulator/kernels/cuda_on_host.h>
#include <lockstep/models/kernels/kernel.cuh>
// clang-format on

namespace lockstep::simulator {
namespace {

using namespace models::kernels;

template <class P>
void list_arrays(KernelArrays& arrays, P& problem) {
  for (Array& array :
       std::span(reinterpret_cast<Array*>(&problem.arrays), sizeof problem.arrays / sizeof(Array)))
    arrays.add(array.data, array.bytes, array.is_written);
}

template <class P>
void register_problem() {
  if constexpr (P::kIsTyped) {
    register_kernel<kernel<P, float>>(P::kTitle, list_arrays<P>);
    register_kernel<kernel<P, c10::BFloat16>>(P::kTitle, list_arrays<P>);
    register_kernel<kernel<P, c10::Half>>(P::kTitle, list_arrays<P>);
  } else {
    register_kernel<kernel<P, void>>(P::kTitle, list_arrays<P>);
  }
}

template <class... Problems>
void register_all(const std::variant<Problems...>* /*any*/) {
  (register_problem<Problems>(), ...);
}

__attribute__((constructor)) void register_own_kernels() {
  register_all(static_cast<AnyProblem*>(nullptr));
}

}  // namespace
}  // namespace lockstep::simulator
