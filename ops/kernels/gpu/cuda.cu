#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <lockstep/ops/kernels/gpu/device.cuh>

// The kernels use the names above.
#include <lockstep/ops/kernels/gpu/all.cuh>

namespace lockstep::models::kernels {

void run_on_gpu(const AnyProblem& problem) {
  std::visit(
      [](const auto& each) {
        const auto launch = launch_for(each);
        launch.kernel<<<launch.grid, launch.block, 0, c10::cuda::getCurrentCUDAStream()>>>(each);
      },
      problem);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

int multiprocessors() {
  int count = 0;
  C10_CUDA_CHECK(
      cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, c10::cuda::current_device()));
  return count;
}

}  // namespace lockstep::models::kernels
