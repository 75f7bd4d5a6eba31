// CUDA's calls about graphs. A graph is the launches of one stream, and a replay runs them as one.
#include <atomic>

#include <lockstep/simulator/api/api.h>
#include <lockstep/simulator/machine/streams.h>

using namespace lockstep::simulator;

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names
struct CUgraph_st {
  std::vector<Launch> launches;
};

struct CUgraphExec_st {
  Launch all;
};
// NOLINTEND(readability-identifier-naming)

LOCKSTEP_STUB(cudaThreadExchangeStreamCaptureMode, enter_context())

LOCKSTEP_EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static std::atomic<uint64_t> captures = 0;
  return in_context([&] {
    if (stream == nullptr || capture_of(stream)) return cudaErrorStreamCaptureUnsupported;
    capture_of(stream) = std::make_unique<Graph>(Graph{++captures});
    return cudaSuccess;
  });
}

LOCKSTEP_EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return in_context([&] {
    const std::unique_ptr<Graph> graph = std::move(capture_of(stream));
    if (!graph || !graph->is_valid) return cudaErrorStreamCaptureInvalidated;
    *pGraph = new CUgraph_st{std::move(graph->launches)};
    return cudaSuccess;
  });
}

// CUDA 12 and 13 differ in this call's name, and in its later arguments.
#if CUDART_VERSION >= 13000
LOCKSTEP_EXPORT cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*,
                                         uint64_t*) __asm__("cudaStreamGetCaptureInfo");
#else
LOCKSTEP_EXPORT cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*,
                                         uint64_t*) __asm__("cudaStreamGetCaptureInfo_v2");
#endif
cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, uint64_t* id) {
  const Graph* const graph = stream != nullptr ? capture_of(stream).get() : nullptr;
  *status = graph == nullptr  ? cudaStreamCaptureStatusNone
            : graph->is_valid ? cudaStreamCaptureStatusActive
                              : cudaStreamCaptureStatusInvalidated;
  if (graph != nullptr && id != nullptr) *id = graph->id;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                                  cudaStreamCaptureStatus* pCaptureStatus) {
  return capture_info(stream, pCaptureStatus, nullptr);
}

LOCKSTEP_EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes,
                                              size_t* numNodes) {
  *numNodes = graph->launches.size();
  return nodes == nullptr ? cudaSuccess : unsupported("a look at the nodes of a CUDA graph");
}

LOCKSTEP_EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec,
                                                          cudaGraph_t graph, unsigned long long) {
  Launch all{.name = "a CUDA graph"};
  for (const Launch& each : graph->launches) {
    all.accesses.insert(all.accesses.end(), each.accesses.begin(), each.accesses.end());
    all.waits |= each.waits;
  }
  all.run = [launches = std::make_shared<const std::vector<Launch>>(graph->launches)] {
    for (const Launch& each : *launches) each.run();
  };
  *pGraphExec = new CUgraphExec_st{std::move(all)};
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return in_context([&] {
    ++report().launches;
    launch(stream, graphExec->all);
  });
}

LOCKSTEP_EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

LOCKSTEP_EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  delete graphExec;
  return cudaSuccess;
}
