#include <stdexcept>

#include <lockstep/ops/kernels/problems.h>

namespace lockstep::models::kernels {
namespace {

[[noreturn]] void refuse_gpu() {
  throw std::runtime_error("this lockstep has no CUDA kernels. Build it against a CUDA LibTorch.");
}

}  // namespace

void run_on_gpu(const AnyProblem& /*problem*/) { refuse_gpu(); }
int multiprocessors() { refuse_gpu(); }

}  // namespace lockstep::models::kernels
