#include "capture.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

namespace lockstep::detail {

bool is_capturing(c10::Device device) {
  return device.is_cuda() &&
         c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

std::vector<Launches> capture(c10::Device device, const std::vector<Launches>& parts) {
  // The pool hands its streams out in turn, so a new one each time would at last be the loader's.
  static std::array<std::optional<c10::cuda::CUDAStream>, C10_COMPILE_TIME_MAX_GPUS> streams;
  std::optional<c10::cuda::CUDAStream>& stream = streams.at(device.index());
  if (!stream) stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index());
  // LibTorch sets up the generator of a capture on this stream, while replays use it on another.
  c10::cuda::device_synchronize();
  // cuBLAS keeps a workspace for each stream. These graphs get their own, in their own memory.
  at::cuda::clearCublasWorkspaces();
  const std::shared_ptr<void> no_workspace(nullptr,
                                           [](void*) { at::cuda::clearCublasWorkspaces(); });
  const c10::cuda::CUDAStreamGuard on_stream(*stream);
  const at::cuda::MempoolId_t pool = at::cuda::graph_pool_handle();
  std::vector<Launches> replays;
  for (const Launches& part : parts) {
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads, such as the watchdog and the loader's, go on using CUDA.
    graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    try {
      part();
    } catch (...) {
      // If CUDA has given the capture up, ending it throws too, and says less.
      const std::exception_ptr cause = std::current_exception();
      try {
        graph->capture_end();
      } catch (const c10::Error&) {
        std::rethrow_exception(cause);
      }
      throw;
    }
    graph->capture_end();
    replays.emplace_back([graph] { graph->replay(); });
  }
  stream->synchronize();
  return replays;
}

}  // namespace lockstep::detail
