#pragma once

// The scan's kernel. nvcc compiles it for GPUs, and the simulator compiles it for the host.
#include <lockstep/models/scan/thread.h>

namespace lockstep::models::scan {

template <Pass kPass, class T>
__global__ void __launch_bounds__(kThreadsPerBlock) scan_kernel(const Problem<T> problem) {
  run_thread<kPass>(problem, blockIdx.x, static_cast<int>(threadIdx.x));
}

}  // namespace lockstep::models::scan
