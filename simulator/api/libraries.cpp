// NVIDIA's math libraries. cuBLAS accepts its calls in a rehearsal, so that a matrix product's real
// host code runs, with its checks and its workspace. The other libraries refuse to start.
#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/machine/rehearsal.h>

using namespace lockstep::simulator;

namespace {

int call_cublas(const char* function) {
  Rehearsal* const rehearsal = Rehearsal::current();
  if (rehearsal == nullptr) return unsupported(std::string(function) + " outside an operator");
  ++rehearsal->launches;
  rehearsal->called_cublas = true;
  return 0;
}

int refuse_to_start(const char* library) {
  Rehearsal* const rehearsal = Rehearsal::current();
  if (rehearsal == nullptr) return unsupported(std::string(library) + " outside an operator");
  rehearsal->cut_short = true;
  return 1;  // An error, in each of them.
}

}  // namespace

LOCKSTEP_STUB(cudnnCreate, refuse_to_start("cuDNN"))
LOCKSTEP_STUB(cufftCreate, refuse_to_start("cuFFT"))
LOCKSTEP_STUB(cusolverDnCreate, refuse_to_start("cuSOLVER"))
LOCKSTEP_STUB(cusparseCreate, refuse_to_start("cuSPARSE"))

LOCKSTEP_STUB(cublasCreate_v2, 0)
LOCKSTEP_STUB(cublasDestroy_v2, 0)
LOCKSTEP_STUB(cublasGetMathMode, 0)
LOCKSTEP_STUB(cublasGetPointerMode_v2, 0)
LOCKSTEP_STUB(cublasSetMathMode, 0)
LOCKSTEP_STUB(cublasSetPointerMode_v2, 0)
LOCKSTEP_STUB(cublasSetStream_v2, 0)
LOCKSTEP_STUB(cublasSetWorkspace_v2, 0)
LOCKSTEP_STUB(cublasLtMatmulDescCreate, 0)
LOCKSTEP_STUB(cublasLtMatmulDescDestroy, 0)
LOCKSTEP_STUB(cublasLtMatmulDescSetAttribute, 0)
LOCKSTEP_STUB(cublasLtMatmulPreferenceCreate, 0)
LOCKSTEP_STUB(cublasLtMatmulPreferenceDestroy, 0)
LOCKSTEP_STUB(cublasLtMatmulPreferenceSetAttribute, 0)
LOCKSTEP_STUB(cublasLtMatrixLayoutCreate, 0)
LOCKSTEP_STUB(cublasLtMatrixLayoutDestroy, 0)
LOCKSTEP_STUB(cublasLtMatrixLayoutSetAttribute, 0)

// NOLINTNEXTLINE(readability-identifier-naming): cuBLAS's name
LOCKSTEP_EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*,
                                                   int, void*, int* algorithms) {
  *algorithms = 1;
  return 0;
}

#define LOCKSTEP_CUBLAS(name) LOCKSTEP_STUB(cublas##name, call_cublas("cublas" #name))
#define LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(name) \
  LOCKSTEP_CUBLAS(S##name)                   \
  LOCKSTEP_CUBLAS(D##name) LOCKSTEP_CUBLAS(C##name) LOCKSTEP_CUBLAS(Z##name)

LOCKSTEP_CUBLAS(LtMatmul)
LOCKSTEP_CUBLAS(GemmEx)
LOCKSTEP_CUBLAS(GemmStridedBatchedEx)
LOCKSTEP_CUBLAS(SgemmEx)
LOCKSTEP_CUBLAS(DotEx)
LOCKSTEP_CUBLAS(Sdot_v2)
LOCKSTEP_CUBLAS(Ddot_v2)
LOCKSTEP_CUBLAS(Cdotc_v2)
LOCKSTEP_CUBLAS(Cdotu_v2)
LOCKSTEP_CUBLAS(Zdotc_v2)
LOCKSTEP_CUBLAS(Zdotu_v2)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(gemm_v2)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(gemmStridedBatched)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(gemv_v2)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(gelsBatched)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(geqrfBatched)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(getrfBatched)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(getrsBatched)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(trsm_v2)
LOCKSTEP_CUBLAS_FOR_EACH_DTYPE(trsmBatched)
