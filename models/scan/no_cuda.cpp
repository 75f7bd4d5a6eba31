#include <stdexcept>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <lockstep/models/scan/problem.h>

namespace lockstep::models::scan {

template <class T>
void run_on_gpu(Pass /*pass*/, const Problem<T>& /*problem*/) {
  throw std::runtime_error("this lockstep has no CUDA kernels. Build it against a CUDA LibTorch.");
}

template void run_on_gpu(Pass, const Problem<float>&);
template void run_on_gpu(Pass, const Problem<c10::Half>&);
template void run_on_gpu(Pass, const Problem<c10::BFloat16>&);

}  // namespace lockstep::models::scan
