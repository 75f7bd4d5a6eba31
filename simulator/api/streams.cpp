// CUDA's calls about streams and events.
#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/machine/streams.h>

using namespace lockstep::simulator;

namespace {

// Nothing in a capture runs, so the host cannot ask for it or wait for it.
cudaError_t spoil_capture(const Event& event) {
  if (const auto& graph = capture_of(event.stream)) graph->is_valid = false;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t answer_query(const Event& event) {
  if (event.is_captured) return spoil_capture(event);
  if (device_error() != cudaSuccess) return device_error();
  return query(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t wait_on_host(const Event& event) {
  if (event.is_captured) return spoil_capture(event);
  synchronize(event);
  return device_error();
}

}  // namespace

LOCKSTEP_EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority,
                                                             int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return in_context([&] { *pStream = create_stream((flags & cudaStreamNonBlocking) == 0); });
}

LOCKSTEP_EXPORT cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

LOCKSTEP_EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags,
                                                         int) {
  return cudaStreamCreateWithFlags(pStream, flags);
}

// Its work and its events outlive it, so it stays.
LOCKSTEP_STUB(cudaStreamDestroy, cudaSuccess)

LOCKSTEP_EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return in_context([&] { return answer_query(end_of(stream)); });
}

LOCKSTEP_EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([&] { return wait_on_host(end_of(stream)); });
}

LOCKSTEP_EXPORT cudaError_t cudaDeviceSynchronize() {
  return in_context([] {
    synchronize_gpu(current_gpu());
    return device_error();
  });
}

LOCKSTEP_EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return in_context([&] {
    if (event->is_captured ? event->stream != stream : capture_of(stream) != nullptr)
      return unsupported("a CUDA graph of several streams");
    wait_for_event(stream, *event);
    return cudaSuccess;
  });
}

LOCKSTEP_EXPORT cudaError_t cudaStreamAddCallback(cudaStream_t stream,
                                                  cudaStreamCallback_t callback, void* userData,
                                                  unsigned) {
  return in_context([&] {
    launch(stream, {.name = "a stream's callback",
                    .run = [=] { callback(stream, cudaSuccess, userData); },
                    .waits = true});
  });
}

LOCKSTEP_EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context([&] {
    *event = new Event{.gpu = current_gpu()};
    if ((flags & cudaEventDisableTiming) != 0) return;
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  });
}

LOCKSTEP_EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

LOCKSTEP_EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context([&] {
    if (event->gpu != gpu_of(stream)) return cudaErrorInvalidResourceHandle;
    record(*event, stream);
    return cudaSuccess;
  });
}

LOCKSTEP_EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                                     unsigned) {
  return cudaEventRecord(event, stream);
}

LOCKSTEP_EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  is_frozen().wait(true);
  return in_context([&] { return answer_query(*event); });
}

LOCKSTEP_EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context([&] { return wait_on_host(*event); });
}

// This is the time that the simulation took, which says nothing of a GPU's.
LOCKSTEP_EXPORT cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return in_context([&] {
    for (const Event* event : {start, end}) {
      if (!event->time || event->stream == nullptr) return cudaErrorInvalidResourceHandle;
    }
    const std::optional<float> elapsed = milliseconds_between(*start, *end);
    *ms = elapsed.value_or(0);
    return elapsed ? cudaSuccess : cudaErrorNotReady;
  });
}
