#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <lockstep/models/kernels/kernel.cuh>

namespace lockstep::models::kernels {
namespace {

template <class P>
auto kernel_for(const P& problem) {
  if constexpr (P::kIsTyped) {
    const Type type = problem.arrays.delta.type;
    if (type == Type::fp32) return kernel<P, float>;
    return type == Type::bf16 ? kernel<P, c10::BFloat16> : kernel<P, c10::Half>;
  } else {
    return kernel<P, void>;
  }
}

struct Launch {
  template <class P>
  void operator()(const P& problem) const {
    const int64_t threads = problem.tasks * kThreadsPerTask<P>;
    const auto blocks = static_cast<unsigned>((threads + kThreadsPerBlock - 1) / kThreadsPerBlock);
    kernel_for(problem)<<<blocks, kThreadsPerBlock, 0, c10::cuda::getCurrentCUDAStream()>>>(
        problem);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

}  // namespace

void run_on_gpu(const AnyProblem& problem) { std::visit(Launch(), problem); }

}  // namespace lockstep::models::kernels
