#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/models/scan/kernel.cuh>

namespace lockstep::models::scan {

template <class T>
void run_on_gpu(Pass pass, const Problem<T>& problem) {
  const auto kernel =
      pass == Pass::forward ? scan_kernel<Pass::forward, T> : scan_kernel<Pass::backward, T>;
  const auto blocks = static_cast<unsigned>(blocks_for(problem));
  kernel<<<blocks, kThreadsPerBlock, 0, c10::cuda::getCurrentCUDAStream()>>>(problem);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template void run_on_gpu(Pass, const Problem<float>&);
template void run_on_gpu(Pass, const Problem<c10::Half>&);
template void run_on_gpu(Pass, const Problem<c10::BFloat16>&);

}  // namespace lockstep::models::scan
