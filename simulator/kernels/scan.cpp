// The scan kernel, from the source that nvcc compiles.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/simulator/kernels/registry.h>

// clang-format off
#include <lockstep/simulator/kernels/cuda_on_host.h>
#include <lockstep/models/scan/kernel.cuh>
// clang-format on

namespace lockstep::simulator {
namespace {

using namespace models::scan;

template <class T>
void list_arrays(KernelArrays& arrays, Problem<T>& p) {
  const int64_t rows = int64_t{kRoutes} * p.batch;
  const int64_t map = int64_t{p.batch} * p.pixels() * p.channels;
  const int64_t state = int64_t{p.states} * p.channels;
  arrays.add(p.u, map);
  arrays.add(p.delta, kRoutes * map);
  arrays.add(p.A, kRoutes * state);
  for (const float** pointer : {&p.B, &p.C}) arrays.add(*pointer, rows * p.pixels() * p.states);
  for (const float** pointer : {&p.D, &p.bias}) arrays.add(*pointer, kRoutes * p.channels);
  arrays.add(p.saved, rows * (p.segments() - 1) * state);
  for (float** pointer : {&p.y, &p.d_u}) arrays.add(*pointer, map);
  arrays.add(p.d_y, map);
  arrays.add(p.d_delta, kRoutes * map);
  for (float** pointer : {&p.d_A, &p.carry}) arrays.add(*pointer, rows * state);
  for (float** pointer : {&p.d_B, &p.d_C}) arrays.add(*pointer, rows * p.pixels() * p.states);
  for (float** pointer : {&p.d_D, &p.d_bias}) arrays.add(*pointer, rows * p.channels);
}

template <class T>
void register_both_passes() {
  register_kernel<scan_kernel<Pass::forward, T>>("cross_scan", list_arrays<T>);
  register_kernel<scan_kernel<Pass::backward, T>>("cross_scan's backward", list_arrays<T>);
}

__attribute__((constructor)) void register_scan() {
  register_both_passes<float>();
  register_both_passes<c10::Half>();
  register_both_passes<c10::BFloat16>();
}

}  // namespace
}  // namespace lockstep::simulator
