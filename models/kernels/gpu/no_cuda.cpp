#include <stdexcept>

#include <lockstep/models/kernels/problems.h>

namespace lockstep::models::kernels {

void run_on_gpu(const AnyProblem& /*problem*/) {
  throw std::runtime_error("this lockstep has no CUDA kernels. Build it against a CUDA LibTorch.");
}

}  // namespace lockstep::models::kernels
