#include "activations.h"

#include <malloc.h>

#include <lockstep/trainer/gpu_memory.h>

namespace lockstep::trainer {
namespace {

int64_t heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

// What the heap gives back when the graph of two samples is dropped. The weights need no storage.
int64_t measure_on_cpu(const Forward& forward, int64_t rows) {
  at::Tensor output = forward(2, at::kCPU);
  const int64_t with_graph = heap_bytes();
  output.reset();
  return std::max<int64_t>(with_graph - heap_bytes(), 0) / 2 * rows;
}

// The allocator's peak for two sizes of batch, carried on in a line. That takes in what a formula
// would miss: autocast's copies of the weights, workspaces, and backward's own temporaries.
int64_t measure_on_gpu(torch::nn::Module& model, const nn::Weights& weights, const Forward& forward,
                       int64_t rows, c10::Device gpu) {
  nn::fill(model, weights, gpu);
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) parameter.mutable_grad() = at::zeros_like(parameter);
  }
  const int64_t at_rest = gpu_memory(gpu).allocated.current;
  const auto peak = [&](int64_t samples) {
    at::accelerator::resetPeakStats(gpu.index());
    forward(samples, gpu).sum().backward();
    return gpu_memory(gpu).allocated.peak - at_rest;
  };
  peak(2);  // The first run also checks the kernels and creates the workspaces.
  const int64_t of_two = peak(2);
  return of_two + ((peak(4) - of_two) / 2 * (rows - 2));
}

}  // namespace

int64_t measure_activations(torch::nn::Module& model, const nn::Weights& weights,
                            const Forward& forward, int64_t rows, c10::Device device) {
  const int64_t on_cpu = measure_on_cpu(forward, rows);
  if (device.is_cpu()) return on_cpu;
  try {
    return measure_on_gpu(model, weights, forward, rows, device);
  } catch (const c10::OutOfMemoryError&) {
    // An estimate is most wanted for a model that does not fit.
    return on_cpu;
  }
}

}  // namespace lockstep::trainer
